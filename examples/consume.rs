//! Joins a group and prints each message's queue and body. Ctrl-D makes it leave cleanly.
//!
//! ```sh
//! cargo run --example consume -- 127.0.0.1:9876 orders shipping [--orderly] [TAG...]
//! ```

use kerolox::client::{Consumer, Filter, Position};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (flags, args): (Vec<_>, Vec<_>) = std::env::args().skip(1).partition(|arg| arg == "--orderly");
    let [name_servers, topic, group, tags @ ..] = &args[..] else {
        return Err("usage: consume NAME_SERVERS TOPIC GROUP [--orderly] [TAG...]".into());
    };
    let filter = if tags.is_empty() { Filter::all() } else { Filter::tags(tags) };
    let builder = Consumer::builder(name_servers, group).subscribe(topic, filter).start_at(Position::First);
    let mut consumer = if flags.is_empty() { builder } else { builder.orderly() }.connect().await?;

    let mut end_of_input = tokio::task::spawn_blocking(|| std::io::stdin().lines().count());
    loop {
        tokio::select! {
            _ = &mut end_of_input => return Ok(consumer.shutdown().await?),
            delivery = consumer.recv() => match delivery {
                Ok(delivery) => {
                    println!("{} {}", delivery.queue(), String::from_utf8_lossy(delivery.body()));
                    delivery.ack();
                }
                Err(error) => eprintln!("{error}"),
            },
        }
    }
}
