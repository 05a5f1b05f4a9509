//! Sends a file as one compressed message, and prints the message's id. Consumers get the file as it was.
//!
//! ```sh
//! cargo run --example compress -- 127.0.0.1:9876 documents zstd README.md
//! ```

use kerolox::client::{Compression, Message, Producer};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [name_servers, topic, format, path] = &args[..] else {
        return Err("usage: compress NAME_SERVERS TOPIC zlib|lz4|zstd FILE".into());
    };
    let format = match format.as_str() {
        "zlib" => Compression::Zlib,
        "lz4" => Compression::Lz4,
        "zstd" => Compression::Zstd,
        _ => return Err("the formats are zlib, lz4 and zstd".into()),
    };
    let producer = Producer::builder(name_servers).compression(format).connect().await?;
    println!("{}", producer.send(&Message::new(topic, std::fs::read(path)?)).await?.id);
    Ok(())
}
