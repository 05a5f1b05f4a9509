//! Taking a timer back.

use std::time::Duration;

use kerolox::client::{ErrorKind, Producer};

use super::site::{Site, take};

const TOO_LATE: Option<i32> = Some(604);

#[tokio::test]
async fn a_recalled_timer_never_fires_and_one_that_has_fired_cannot_be_recalled() {
    let site = Site::new(1).await;
    let other = Producer::builder(&site.name_servers).connect().await.unwrap();
    let set = async |body, seconds| {
        let timer = site.message(body).delay(Duration::from_secs(seconds));
        site.producer.send(&timer).await.unwrap().recall_handle.unwrap()
    };
    // On a busy machine the timer can fire first. A longer one is then tried.
    let (mut seconds, mut fired) = (2, 0);
    while let Err(error) = other.recall(&set("recalled", seconds).await).await {
        assert_eq!(error.code(), TOO_LATE, "{error}");
        (seconds, fired) = (seconds * 2, fired + 1);
    }
    let kept = set("kept", seconds + 1).await;
    let mut consumer = site.member().connect().await.unwrap();
    assert_eq!(take(&mut consumer, fired + 1).await[fired], "kept");
    assert_eq!(other.recall(&kept).await.unwrap_err().code(), TOO_LATE);

    assert_eq!(site.producer.send(&site.message("plain")).await.unwrap().recall_handle, None);
    assert_eq!(other.recall("no handle").await.unwrap_err().kind(), ErrorKind::Invalid);
}
