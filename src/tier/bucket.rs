//! The real store: S3 or a directory, through the `object_store` crate, on threads of its own.

use std::error::Error;
use std::fmt;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ClientConfigKey, GetOptions, ObjectStore, ObjectStoreExt, PutPayload, RetryConfig};
use tokio::runtime::{Builder, Handle, Runtime};

use crate::log::random_id;
use crate::log::tier::store::{Listed, Reply};
use crate::log::tier::{Store, StoreError};
use crate::runtime::host;

/// A consumer's read is given 10 s. A request ends before that, so that the consumer is told the cause.
const REQUEST_MAX: Duration = Duration::from_secs(8);
/// A request that moves many bytes is given longer, as if the link had only this speed.
const BYTES_PER_SECOND_MIN: u64 = 256 << 10;
/// For a listing or a whole object, whose size is not known.
const LONG_REQUEST_MAX: Duration = Duration::from_secs(600);
/// The library repeats a request that was throttled or not sent. After these, the caller decides.
const RETRIES_MAX: usize = 3;
const THREADS_MAX: usize = 4;
/// These read and write the files of a tier in a directory.
const BLOCKING_THREADS_MAX: usize = 32;

/// Where a tier is.
#[derive(Clone, Debug)]
pub enum TierUrl {
    S3 { bucket: String, prefix: Path },
    Directory(PathBuf),
}

impl TierUrl {
    pub fn parse(text: &str) -> Result<TierUrl, String> {
        let expected = "expected s3://BUCKET/PREFIX or file:///DIRECTORY";
        let (scheme, rest) = text.trim().split_once("://").ok_or(expected)?;
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let is_bucket = bucket.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte));
        match &*scheme.to_lowercase() {
            "file" if rest.starts_with('/') => Ok(TierUrl::Directory(rest.into())),
            "s3" if is_bucket && !bucket.is_empty() => {
                let prefix = Path::parse(prefix).map_err(|error| format!("{expected}: {error}"))?;
                Ok(TierUrl::S3 { bucket: bucket.to_owned(), prefix })
            }
            "s3" | "http" | "https" => Err(format!(
                "{expected}; the server goes in the variable AWS_ENDPOINT_URL, and the keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            )),
            _ => Err(expected.into()),
        }
    }
}

impl fmt::Display for TierUrl {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            TierUrl::S3 { bucket, prefix } => write!(f, "s3://{bucket}/{prefix}"),
            TierUrl::Directory(path) => write!(f, "file://{}", path.display()),
        }
    }
}

/// A [`Store`] at a [`TierUrl`].
#[derive(Debug)]
pub struct Bucket {
    objects: Arc<dyn ObjectStore>,
    threads: Handle,
    /// It is `None` only while this is dropped.
    runtime: Option<Runtime>,
}

impl Bucket {
    /// It makes no request, so a broker starts while its store is down. S3's settings come from the `AWS_*` variables.
    pub fn open(url: &TierUrl) -> Result<Bucket> {
        let objects = match url {
            TierUrl::S3 { bucket, prefix } => open_s3(bucket, prefix),
            TierUrl::Directory(path) => open_directory(path),
        };
        let objects = objects.with_context(|| format!("cannot use the tier at {url}"))?;
        let runtime = Builder::new_multi_thread()
            .worker_threads((host::cores() / 2).clamp(1, THREADS_MAX))
            .max_blocking_threads(BLOCKING_THREADS_MAX)
            .thread_name("tier-store")
            .on_thread_start(host::give_way)
            .enable_all()
            .build()?;
        Ok(Bucket { objects, threads: runtime.handle().clone(), runtime: Some(runtime) })
    }

    /// Tries each kind of request that a broker makes, on an object of its own.
    pub async fn probe(&self) -> Result<(), StoreError> {
        let directory = format!("probe-{:016x}", random_id());
        let name = format!("{directory}/object");
        self.put(&name, vec!["probe".into()]).await?;
        let (read, listed) = (self.get(&name, Some(1..4096)).await, self.list(&directory).await);
        self.delete(&name).await?;
        if read? != "robe" || listed?.len() != 1 {
            return Err(StoreError::Failed("the store does not show at once what was written to it".into()));
        }
        Ok(())
    }

    fn start<T, F>(
        &self,
        name: &str,
        limit: Duration,
        request: impl FnOnce(Arc<dyn ObjectStore>, Path) -> F,
    ) -> Reply<T>
    where
        T: Send + 'static,
        F: Future<Output = object_store::Result<T>> + Send + 'static,
    {
        let (request, name) = (request(self.objects.clone(), name.into()), name.to_owned());
        let task = self.threads.spawn(async move {
            match tokio::time::timeout(limit, request).await {
                Ok(Ok(outcome)) => Ok(outcome),
                Ok(Err(object_store::Error::NotFound { .. })) => Err(StoreError::NotFound(name)),
                Ok(Err(error)) => Err(StoreError::Failed(format!("{}, for {name}", root_cause(&error)))),
                Err(_) => {
                    Err(StoreError::Failed(format!("no answer within {} s, for {name}", limit.as_secs())))
                }
            }
        });
        Box::pin(async { task.await.unwrap_or_else(|error| Err(StoreError::Failed(error.to_string()))) })
    }
}

impl Store for Bucket {
    fn get(&self, name: &str, range: Option<Range<u64>>) -> Reply<Bytes> {
        let limit = if range.is_some() { REQUEST_MAX } else { LONG_REQUEST_MAX };
        self.start(name, limit, |objects, path| async move {
            objects.get_opts(&path, GetOptions::new().with_range(range)).await?.bytes().await
        })
    }

    fn put(&self, name: &str, parts: Vec<Bytes>) -> Reply<()> {
        let payload = PutPayload::from_iter(parts);
        let limit = REQUEST_MAX + Duration::from_secs(payload.content_length() as u64 / BYTES_PER_SECOND_MIN);
        // A missing bucket must not pass for a missing object.
        let put = self
            .start(name, limit, |objects, path| async move { objects.put(&path, payload).await.map(drop) });
        Box::pin(async {
            put.await.map_err(|error| match error {
                StoreError::NotFound(_) => StoreError::Failed("the bucket does not exist".into()),
                other => other,
            })
        })
    }

    fn list(&self, directory: &str) -> Reply<Vec<Listed>> {
        self.start(directory, LONG_REQUEST_MAX, |objects, path| async move {
            let found = objects.list_with_delimiter(Some(&path)).await?;
            let listed = |path: &Path, modified_ms| Listed {
                name: path.filename().unwrap_or_default().into(),
                modified_ms,
            };
            let objects =
                found.objects.iter().map(|it| listed(&it.location, it.last_modified.timestamp_millis()));
            Ok(objects.chain(found.common_prefixes.iter().map(|path| listed(path, 0))).collect())
        })
    }

    fn delete(&self, name: &str) -> Reply<()> {
        self.start(name, REQUEST_MAX, |objects, path| async move {
            match objects.delete(&path).await {
                Err(object_store::Error::NotFound { .. }) => Ok(()),
                outcome => outcome,
            }
        })
    }
}

impl Drop for Bucket {
    /// A runtime's own `drop` would wait for requests that hang, and panics inside another runtime.
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

fn open_s3(bucket: &str, prefix: &Path) -> Result<Arc<dyn ObjectStore>> {
    // This fails only if it has been done before.
    let _ = Arc::unwrap_or_clone(crate::net::provider()).install_default();
    let timeout = humantime::format_duration(LONG_REQUEST_MAX).to_string();
    let s3 = AmazonS3Builder::from_env()
        .with_bucket_name(bucket)
        .with_allow_http(true)
        .with_config(AmazonS3ConfigKey::Client(ClientConfigKey::Timeout), timeout)
        .with_retry(RetryConfig {
            max_retries: RETRIES_MAX,
            retry_timeout: REQUEST_MAX,
            ..Default::default()
        })
        .build()?;
    Ok(Arc::new(PrefixStore::new(s3, prefix.clone())))
}

/// The directory is not created. If it is a mount that is missing, the tier would land on the wrong disk.
fn open_directory(path: &std::path::Path) -> Result<Arc<dyn ObjectStore>> {
    ensure!(path.is_dir(), "there is no such directory: create it, or mount it");
    Ok(Arc::new(LocalFileSystem::new_with_prefix(path)?.with_fsync(true).with_automatic_cleanup(true)))
}

/// The outer errors only say which layer of the library has failed.
fn root_cause(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error).to_string()
}
