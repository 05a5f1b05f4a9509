//! What the server does with a client's frames when no shard serves the connection: refuses it, or relays it.

use std::io;

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use super::{dialect, output};
use crate::model::RequestError;
use crate::net::Stream;
use crate::wire::frame::PREFIX_BYTES;
use crate::wire::{Header, Prefix};

const REFUSED_HEADER_BYTES_MAX: usize = 16 << 10;

/// Answers the first request with `error`, so that its sender learns why, and closes the connection.
pub async fn refuse(mut stream: Stream, error: &RequestError) -> io::Result<()> {
    let (mut frame, mut header, mut response) = (vec![0; PREFIX_BYTES], Header::default(), Vec::new());
    stream.read_exact(&mut frame).await?;
    let prefix = match Prefix::decode(&frame) {
        Ok(Some(prefix)) if prefix.header_end <= REFUSED_HEADER_BYTES_MAX => prefix,
        _ => return Err(io::ErrorKind::InvalidData.into()),
    };
    frame.resize(prefix.header_end, 0);
    stream.read_exact(&mut frame[PREFIX_BYTES..]).await?;
    header.decode(prefix, &frame).map_err(io::Error::other)?;
    if let Some(request) = dialect::request_id(&header) {
        output::encode_failure(request, error, &mut response);
    }
    stream.write_all(&response).await?;
    stream.shutdown().await?;
    // Closing on unread input would reset the connection, and might take the response with it.
    tokio::io::copy(&mut stream, &mut tokio::io::sink()).await.map(drop)
}

/// Copies one frame as it arrives, without decoding it, and flushes unless the next is at hand.
pub async fn copy_frame(
    from: &mut BufReader<impl AsyncRead + Unpin>,
    to: &mut (impl AsyncWrite + Unpin),
) -> io::Result<()> {
    let length = from.read_u32().await?;
    to.write_u32(length).await?;
    let mut left = length as usize;
    while left > 0 {
        let arrived = from.fill_buf().await?;
        if arrived.is_empty() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let count = arrived.len().min(left);
        to.write_all(&arrived[..count]).await?;
        from.consume(count);
        left -= count;
    }
    if from.buffer().is_empty() { to.flush().await } else { Ok(()) }
}
