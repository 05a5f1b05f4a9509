package kerolox.clients;

import static java.nio.charset.StandardCharsets.ISO_8859_1;
import static kerolox.fixture.Messages.acknowledged;
import static kerolox.fixture.Messages.message;
import static kerolox.fixture.Messages.numbered;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import kerolox.fixture.BrokerTest;
import kerolox.fixture.Kerolox;
import kerolox.fixture.OwnBroker;
import org.junit.jupiter.api.Test;

class DamageTest extends BrokerTest {
    @Test
    @OwnBroker
    void bitFlippedInTheLastFrameAfterAKillCostsOnlyItsMessage(Kerolox broker) throws Exception {
        admin.putTopic(topic, 1);
        List<String> sent = new ArrayList<>(numbered("body", 50));
        acknowledged(producer.send(sent.stream().map(body -> message(topic, body)).toList()));
        broker.kill();
        // Within a second of a send the mark may not vouch for it yet. Without the mark, that is certain.
        Files.delete(broker.dataDirectory().resolve("mark"));
        Path segment = broker.dataDirectory().resolve("00000000000000000000.log");
        byte[] bytes = Files.readAllBytes(segment);
        bytes[new String(bytes, ISO_8859_1).indexOf(sent.remove(49))] ^= 1;
        Files.write(segment, bytes);
        broker.start();

        long offset = acknowledged(producer.send(message(topic, "next"))).getQueueOffset();
        assertTrue(offset >= 50, "offset " + offset + " was used again");
        sent.add("next");
        clients.member(group).join(topic).awaitExactly(sent);
    }
}
