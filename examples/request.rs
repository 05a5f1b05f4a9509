//! Sends each argument as a request, and prints the reply. The example `reply` answers them.
//!
//! ```sh
//! cargo run --example request -- 127.0.0.1:9876 questions hello
//! ```

use std::time::Duration;

use kerolox::client::{Message, Producer};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [name_servers, topic, questions @ ..] = &args[..] else {
        return Err("usage: request NAME_SERVERS TOPIC TEXT...".into());
    };
    let producer = Producer::builder(name_servers).connect().await?;
    for question in questions {
        let reply =
            producer.request(&Message::new(topic, question.as_str()), Duration::from_secs(60)).await?;
        println!("{}", String::from_utf8_lossy(reply.body()));
    }
    Ok(())
}
