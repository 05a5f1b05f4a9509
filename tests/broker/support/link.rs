//! The verbs of the protocol, over a socket or a simulated connection.

use kerolox::internals::client::Response;
use kerolox::internals::message::{Item, Message, decode_offset_id};
use kerolox::internals::model::TopicStatus;
use kerolox::internals::wire::{
    Command, FLAG_HOLD, FLAG_ONEWAY, FLAG_SUBSCRIPTION, Header, Prefix, PullOffsets, request,
};
use serde_json::{Value, json};

/// Offsets and bodies.
pub type Messages = Vec<(u64, Vec<u8>)>;

/// A request as a stock client would make it, whose fields a test may then change.
#[derive(Clone, Debug)]
pub struct Request {
    code: i32,
    opaque: i32,
    flag: i32,
    fields: Vec<(&'static str, String)>,
    body: Vec<u8>,
}

impl Request {
    pub fn new(code: i32) -> Request {
        Request { code, opaque: 0, flag: 0, fields: Vec::new(), body: Vec::new() }
    }

    pub fn with(self, name: &'static str, value: impl ToString) -> Request {
        let mut request = self.without(name);
        request.fields.push((name, value.to_string()));
        request
    }

    pub fn without(mut self, name: &str) -> Request {
        self.fields.retain(|(other, _)| *other != name);
        self
    }

    pub fn field_names(&self) -> Vec<&'static str> {
        self.fields.iter().map(|(name, _)| *name).collect()
    }

    pub fn body(self, body: impl Into<Vec<u8>>) -> Request {
        Request { body: body.into(), ..self }
    }

    pub fn as_code(&self, code: i32) -> Request {
        Request { code, ..self.clone() }
    }

    pub fn numbered(self, opaque: i32) -> Request {
        Request { opaque, ..self }
    }

    pub fn oneway(self) -> Request {
        Request { flag: FLAG_ONEWAY, ..self }
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        let begin = if self.flag == FLAG_ONEWAY { Command::oneway } else { Command::request };
        let command = begin(&mut out, self.code, self.opaque);
        self.fields.iter().fold(command, |command, (name, value)| command.text(name, value)).body(&self.body);
        out
    }

    pub fn topic(topic: &str, queues: u32) -> Request {
        let request = Request::new(request::UPDATE_TOPIC).with("topic", topic).with("perm", 6);
        request.with("readQueueNums", queues).with("writeQueueNums", queues)
    }

    pub fn ordered_topic(topic: &str, queues: u32, slots: u32) -> Request {
        Request::new(request::CREATE_ORDERED_TOPIC)
            .with("topic", topic)
            .with("queues", queues)
            .with("slots", slots)
    }

    pub fn resize(topic: &str, queues: u32) -> Request {
        Request::new(request::RESIZE_TOPIC).with("topic", topic).with("queues", queues)
    }

    pub fn delete_topic(topic: &str) -> Request {
        Request::new(request::DELETE_TOPIC).with("topic", topic)
    }

    pub fn send(topic: &str, queue: u32, body: impl Into<Vec<u8>>) -> Request {
        let request = Request::new(request::SEND_SHORT).with("a", "producers").with("b", topic).with("d", 4);
        request.with("e", queue).with("f", 0).with("g", 1).with("h", 0).body(body)
    }

    pub fn batch(topic: &str, queue: u32, bodies: &[Vec<u8>]) -> Request {
        let mut packed = Vec::new();
        bodies.iter().for_each(|body| Item { user_flag: 0, body, properties: b"" }.pack(&mut packed));
        Request::send(topic, queue, packed).with("m", true)
    }

    pub fn tagged(self, tag: &str) -> Request {
        self.property("TAGS", tag)
    }

    /// Adds a property to a send.
    pub fn property(self, name: &str, value: impl std::fmt::Display) -> Request {
        let before = self.fields.iter().find(|(field, _)| *field == "i").map_or("", |(_, text)| text);
        let properties = format!("{before}{name}\u{1}{value}\u{2}");
        self.with("i", properties)
    }

    pub fn after_ms(self, ms: u64) -> Request {
        self.property("TIMER_DELAY_MS", ms)
    }

    pub fn half(self) -> Request {
        self.property("TRAN_MSG", true).property("PGROUP", "producers").with("f", 4)
    }

    /// 8 commits and 12 rolls back.
    pub fn verdict(position: u64, outcome: i32) -> Request {
        let request = Request::new(request::END_TRANSACTION).with("producerGroup", "producers");
        request
            .with("commitLogOffset", position)
            .with("tranStateTableOffset", position)
            .with("commitOrRollback", outcome)
    }

    pub fn recall(topic: &str, receipt: &Response) -> Request {
        let handle = receipt.header.fields.field("recallHandle").text().unwrap();
        Request::new(request::RECALL).with("topic", topic).with("recallHandle", handle)
    }

    pub fn send_back(position: u64) -> Request {
        Request::new(request::SEND_BACK).with("offset", position).with("group", "g")
    }

    pub fn find(topic: &str, key: &str) -> Request {
        Request::new(request::FIND_BY_KEY).with("topic", topic).with("key", key)
    }

    pub fn reset(topic: &str, time_ms: i64) -> Request {
        Request::new(request::RESET_OFFSETS)
            .with("topic", topic)
            .with("group", "g")
            .with("timestamp", time_ms)
    }

    pub fn producer_heartbeat(client: &str) -> Request {
        let body = json!({ "clientID": client, "producerDataSet": [{ "groupName": "producers" }] });
        Request::new(request::HEARTBEAT).body(body.to_string())
    }

    pub fn sql(self, expression: &str) -> Request {
        self.with("expressionType", "SQL92").with("subscription", expression)
    }

    pub fn on_queue(code: i32, topic: &str, queue: u32) -> Request {
        Request::new(code).with("consumerGroup", "g").with("topic", topic).with("queueId", queue)
    }

    pub fn pull(topic: &str, queue: u32, offset: u64) -> Request {
        let request = Request::on_queue(request::PULL, topic, queue).with("queueOffset", offset);
        request.with("maxMsgNums", 32).with("sysFlag", FLAG_SUBSCRIPTION).with("subscription", "*")
    }

    pub fn held(self) -> Request {
        self.with("sysFlag", FLAG_SUBSCRIPTION | FLAG_HOLD).with("suspendTimeoutMillis", 15_000)
    }

    pub fn commit(topic: &str, queue: u32, offset: u64) -> Request {
        Request::on_queue(request::COMMIT_OFFSET, topic, queue).with("commitOffset", offset)
    }

    pub fn heartbeat(client: &str, group: &str, topic: &str, change: impl FnOnce(&mut Value)) -> Request {
        let mut consumer = json!({
            "groupName": group, "messageModel": "CLUSTERING", "consumeFromWhere": "CONSUME_FROM_LAST_OFFSET",
            "subscriptionDataSet": [{ "topic": topic, "subString": "*", "subVersion": 1, "expressionType": "TAG" }],
        });
        change(&mut consumer);
        Request::new(request::HEARTBEAT)
            .body(json!({ "clientID": client, "consumerDataSet": [consumer] }).to_string())
    }

    pub fn lock(code: i32, client: &str, group: &str, topic: &str, queue: u32) -> Request {
        let queues = [json!({ "topic": topic, "brokerName": "broker-a", "queueId": queue })];
        Request::new(code)
            .body(json!({ "consumerGroup": group, "clientId": client, "mqSet": queues }).to_string())
    }
}

/// A frame with any header at all.
pub fn raw_frame(encoding: u8, header: &[u8], body: &[u8]) -> Vec<u8> {
    let length = (4 + header.len() + body.len()) as u32;
    let header_word = u32::from(encoding) << 24 | header.len() as u32;
    [&length.to_be_bytes(), &header_word.to_be_bytes(), header, body].concat()
}

/// A consumer's answer to a request 221 about topic `t`.
pub fn progress(opaque: i32, offsets: impl IntoIterator<Item = (u32, u64)>) -> Vec<u8> {
    let row =
        |(queue, offset)| format!(r#"{{"brokerName":"broker-a","queueId":{queue},"topic":"t"}}:{offset}"#);
    let (rows, mut out) = (offsets.into_iter().map(row).collect::<Vec<_>>().join(","), Vec::new());
    let body = format!(r#"{{"consumerTable":{{}},"messageQueueTable":{{{rows}}}}}"#);
    Command::response(&mut out, 0, opaque).body(body.as_bytes());
    out
}

/// Takes a whole frame off the front of `input`.
pub fn take_frame(input: &mut Vec<u8>) -> Option<Response> {
    let prefix = Prefix::decode(input).unwrap().filter(|prefix| input.len() >= prefix.frame_end)?;
    let mut header = Header::default();
    header.decode(prefix, input).unwrap();
    let body = input.drain(..prefix.frame_end).skip(prefix.header_end).collect();
    Some(Response { header, body })
}

pub fn number(answer: &Response, field: &'static str) -> u64 {
    answer.header.fields.field(field).number().unwrap_or_else(|_| panic!("no {field} in {:?}", answer.header))
}

/// The physical offset in a send's answer.
pub fn position(receipt: &Response) -> u64 {
    decode_offset_id(receipt.header.fields.field("msgId").text().unwrap()).unwrap().1
}

pub fn decoded(answer: &Response) -> Vec<Message<'_>> {
    let mut rest = &answer.body[..];
    let all = std::iter::from_fn(|| Message::decode(&mut rest)).collect();
    assert!(rest.is_empty(), "a pulled message is malformed");
    all
}

/// The offsets and bodies in a pull's answer.
pub fn messages(answer: &Response) -> Messages {
    decoded(answer).iter().map(|message| (message.place().queue_offset.0, message.body.to_vec())).collect()
}

pub fn bodies(messages: Messages) -> Vec<String> {
    messages.into_iter().map(|(_, body)| String::from_utf8(body).unwrap()).collect()
}

pub trait Link {
    fn write(&mut self, bytes: &[u8]);
    /// Waits for the next frame. `None` means that the connection has closed.
    fn read(&mut self) -> Option<Response>;

    /// Passes over the broker's own requests.
    fn read_answer(&mut self) -> Option<Response> {
        std::iter::from_fn(|| self.read()).find(|frame| frame.header.is_response())
    }

    fn call(&mut self, request: &Request) -> Response {
        self.write(&request.encode());
        self.read_answer().expect("an answer")
    }

    #[track_caller]
    fn ok(&mut self, request: &Request) -> Response {
        let answer = self.call(request);
        assert_eq!(answer.header.code, 0, "{}", answer.header.remark);
        answer
    }

    #[track_caller]
    fn refused(&mut self, request: &Request, code: i32, cause: &str) {
        let header = self.call(request).header;
        assert!(header.code == code && header.remark.contains(cause), "{}: {}", header.code, header.remark);
    }

    /// The offset that a request 14, 30 or 31 returns for group `g`.
    #[track_caller]
    fn offset(&mut self, code: i32, topic: &str, queue: u32) -> u64 {
        number(&self.ok(&Request::on_queue(code, topic, queue)), "offset")
    }

    fn status(&mut self, topic: &str) -> TopicStatus {
        self.ok(&Request::new(request::TOPIC_STATUS).with("topic", topic)).json().unwrap()
    }

    /// One of the broker's status table.
    fn figure(&mut self, key: &str) -> String {
        let status: Value = self.ok(&Request::new(request::BROKER_STATUS)).json().unwrap();
        status["table"][key].as_str().unwrap().to_owned()
    }

    /// All that a queue retains from `offset` on.
    #[track_caller]
    fn drain(&mut self, topic: &str, queue: u32, offset: u64) -> Messages {
        self.try_drain(topic, queue, offset).unwrap()
    }

    fn try_drain(&mut self, topic: &str, queue: u32, mut offset: u64) -> Result<Messages, String> {
        let mut all = Vec::new();
        loop {
            let answer = self.call(&Request::pull(topic, queue, offset).with("maxMsgNums", 200));
            match answer.header.code {
                0 | 20 | 21 => all.extend(messages(&answer)),
                19 => return Ok(all),
                _ => return Err(answer.refusal().to_string()),
            }
            offset = PullOffsets::decode(&answer.header.fields).unwrap().next;
        }
    }
}
