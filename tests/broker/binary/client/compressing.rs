//! Producers that compress.

use kerolox::client::{Compression, Producer};

use super::site::{Site, next, start, take};
use crate::support::link::{Link, Request, decoded};

const FORMATS: [Compression; 3] = [Compression::Zlib, Compression::Lz4, Compression::Zstd];

async fn compressing(site: &Site, format: Compression) -> Producer {
    Producer::builder(&site.name_servers).compression(format).connect().await.unwrap()
}

#[tokio::test]
async fn a_compressed_body_arrives_as_it_was_and_so_does_its_retry() {
    let (site, body) = (Site::new(1).await, "teapot ".repeat(2000));
    for format in FORMATS {
        compressing(&site, format).await.send(&site.message(&body)).await.unwrap();
    }
    let mut consumer = site.member().connect().await.unwrap();
    next(&mut consumer).await.retry_after(std::time::Duration::ZERO);
    assert_eq!(take(&mut consumer, 3).await, [&*body; 3]);
}

#[tokio::test]
async fn only_large_single_bodies_are_compressed_and_only_when_asked() {
    let (broker, _directory) = start(&[]);
    let site = Site::at(&broker.name_server, 1).await;
    let [small, large] = [4095, 4096].map(|bytes| site.message("x".repeat(bytes)));
    site.producer.send(&large).await.unwrap();
    let producer = compressing(&site, Compression::Zlib).await;
    producer.send(&small).await.unwrap();
    producer.send_batch(std::slice::from_ref(&large)).await.unwrap();
    for format in FORMATS {
        compressing(&site, format).await.send(&large).await.unwrap();
    }
    let pulled = broker.connect().ok(&Request::pull(&site.topic, 0, 0));
    let stored: Vec<_> = decoded(&pulled).iter().map(|it| (it.system_flag(), it.body.len() < 200)).collect();
    assert_eq!(stored, [(0, false), (0, false), (0, false), (0x301, true), (0x101, true), (0x201, true)]);
}
