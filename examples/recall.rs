//! Sets a timer and prints its recall handle, or takes a timer back by that handle.
//!
//! ```sh
//! handle=$(cargo run --example recall -- 127.0.0.1:9876 reminders 1800 "still unpaid?")
//! cargo run --example recall -- 127.0.0.1:9876 "$handle"
//! ```

use std::time::Duration;

use kerolox::client::{Message, Producer};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    match &args[..] {
        [name_servers, topic, seconds, text] => {
            let delay = Duration::from_secs(seconds.parse().map_err(|_| "SECONDS must be a number")?);
            let producer = Producer::builder(name_servers).connect().await?;
            let receipt = producer.send(&Message::new(topic, text.as_str()).delay(delay)).await?;
            println!("{}", receipt.recall_handle.ok_or("the broker gave no recall handle")?);
        }
        [name_servers, handle] => Producer::builder(name_servers).connect().await?.recall(handle).await?,
        _ => {
            return Err("usage: recall NAME_SERVERS TOPIC SECONDS TEXT, or recall NAME_SERVERS HANDLE".into());
        }
    }
    Ok(())
}
