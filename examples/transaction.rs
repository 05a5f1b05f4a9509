//! Announces a file if and only if it was written, even if this program dies in between.
//!
//! ```sh
//! cargo run --example transaction -- 127.0.0.1:9876 reports report.txt
//! ```

use std::path::Path;
use std::time::Duration;

use kerolox::client::{Message, Producer, StoredMessage, Verdict};

/// Decides for a run that gave no verdict, as long as any producer of the group is online.
async fn check(message: StoredMessage) -> Verdict {
    let is_written = Path::new(&*String::from_utf8_lossy(message.body())).exists();
    let may_be_writing = message.sent_at().elapsed().unwrap_or_default() < Duration::from_secs(60);
    match (is_written, may_be_writing) {
        (true, _) => Verdict::Commit,
        (false, true) => Verdict::Unknown,
        (false, false) => Verdict::Rollback,
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [name_servers, topic, path] = &args[..] else {
        return Err("usage: transaction NAME_SERVERS TOPIC NEW_FILE".into());
    };
    let producer = Producer::builder(name_servers).transactions("reporters", check).connect().await?;
    let transaction = producer.begin(&Message::new(topic, path.as_str())).await?;
    match std::fs::File::create_new(path) {
        Ok(_) => Ok(transaction.commit().await?),
        Err(error) => {
            transaction.rollback().await?;
            Err(error.into())
        }
    }
}
