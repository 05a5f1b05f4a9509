//! Joins a broadcast group and prints a number of messages. Run again with the same directory, it goes on where it
//! stopped. With another directory it is another member, and gets every message too.
//!
//! ```sh
//! cargo run --example broadcast -- 127.0.0.1:9876 prices caches member-1 10
//! ```

use kerolox::client::{Consumer, Filter, Position};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [name_servers, topic, group, directory, count] = &args[..] else {
        return Err("usage: broadcast NAME_SERVERS TOPIC GROUP DIRECTORY COUNT".into());
    };
    let count: usize = count.parse().map_err(|_| "COUNT must be a number")?;
    let builder = Consumer::builder(name_servers, group).subscribe(topic, Filter::all());
    let mut consumer = builder.broadcast(directory).start_at(Position::First).connect().await?;
    for _ in 0..count {
        let delivery = consumer.recv().await?;
        println!("{}", String::from_utf8_lossy(delivery.body()));
        delivery.ack();
    }
    Ok(consumer.shutdown().await?)
}
