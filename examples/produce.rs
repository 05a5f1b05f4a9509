//! Sends each argument as a message whose queue key is its own text, and prints where it went.
//!
//! ```sh
//! cargo run --example produce -- 127.0.0.1:9876 orders alice bob alice
//! ```

use kerolox::client::{Message, Producer};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [name_servers, topic, keys @ ..] = &args[..] else {
        return Err("usage: produce NAME_SERVERS TOPIC KEY...".into());
    };
    let producer = Producer::builder(name_servers).connect().await?;
    for key in keys {
        let message = Message::new(topic, key.as_str());
        // A number has the queue that Java gives a `Long`, and text that of a `String`.
        let message = match key.parse::<i64>() {
            Ok(number) => message.queue_key(number),
            Err(_) => message.queue_key(key),
        };
        let receipt = producer.send(&message).await?;
        println!("{} {} {}", receipt.broker, receipt.queue, receipt.offset);
    }
    Ok(())
}
