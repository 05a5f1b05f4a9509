//! Leases a number of messages, prints each one's body, and acknowledges it. Run several at once to share a queue.
//!
//! ```sh
//! cargo run --example lease -- 127.0.0.1:9876 jobs renderers 10
//! ```

use std::time::Duration;

use kerolox::client::{Filter, LeaseConsumer};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [name_servers, topic, group, count] = &args[..] else {
        return Err("usage: lease NAME_SERVERS TOPIC GROUP COUNT".into());
    };
    let mut left: usize = count.parse().map_err(|_| "COUNT must be a number")?;
    let builder = LeaseConsumer::builder(name_servers, group).subscribe(topic, Filter::all());
    let mut consumer = builder.lease_time(Duration::from_secs(30)).connect().await?;
    while left > 0 {
        for mut lease in consumer.receive(left.min(4)).await? {
            // Work that may outlast the lease asks for more time first.
            if lease.tag() == Some("slow") {
                lease.extend(Duration::from_secs(600)).await?;
            }
            println!("{}", String::from_utf8_lossy(lease.body()));
            lease.ack().await?;
            left -= 1;
        }
    }
    Ok(consumer.shutdown().await?)
}
