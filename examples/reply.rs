//! Answers a number of requests, each with its own text in capitals. The example `request` asks them.
//!
//! ```sh
//! cargo run --example reply -- 127.0.0.1:9876 questions shouters 10
//! ```

use kerolox::client::{Consumer, Error, Filter, Message, Position, Producer, StoredMessage};

async fn answer(producer: &Producer, request: &StoredMessage) -> Result<(), Error> {
    producer.send(&Message::reply_to(request, request.body().to_ascii_uppercase())?).await.map(drop)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [name_servers, topic, group, count] = &args[..] else {
        return Err("usage: reply NAME_SERVERS TOPIC GROUP COUNT".into());
    };
    let count: usize = count.parse().map_err(|_| "COUNT must be a number")?;
    let producer = Producer::builder(name_servers).connect().await?;
    let builder = Consumer::builder(name_servers, group).subscribe(topic, Filter::all());
    let mut consumer = builder.start_at(Position::First).connect().await?;
    for _ in 0..count {
        let request = consumer.recv().await?;
        // A requester waits only for a short time, so a retry would come too late.
        if let Err(error) = answer(&producer, &request).await {
            eprintln!("{error}");
        }
        request.ack();
    }
    Ok(consumer.shutdown().await?)
}
