//! Prevents a malformed message from closing the connection.
//!
//! lapin closes the connection on a frame that it cannot parse, such as one with a `message_id` in GBK, and the broker
//! then redelivers that message indefinitely. [`FilteredStream`] wraps the socket and passes on only the properties
//! that the worker reads.

pub mod body_limiter;
mod filter;
mod rewrite;
mod table;
#[cfg(test)]
mod tests;

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::io::{AsyncRead, AsyncWrite};

use super::budget::ByteBudget;
use body_limiter::BodyLimiter;
use filter::FrameFilter;

const READ_BUFFER_BYTES: usize = 128 * 1024;

/// A decrypted AMQP stream whose incoming messages lapin can always parse.
///
/// It keeps `expiration`, the body's encoding, the trace context, the delivery time headers, and the `reason`, `queue`
/// and `original-expiration` of the latest `x-death` entry. Writes pass through.
pub struct FilteredStream<S> {
    inner: S,
    filter: FrameFilter,
    limiter: Option<BodyLimiter>,
    input: Box<[u8]>,
    output: Vec<u8>,
    /// How many bytes of `output` the caller has read.
    output_position: usize,
}

impl<S> FilteredStream<S> {
    /// Wraps a stream from which nothing has been read yet.
    pub fn new(inner: S) -> Self {
        Self {
            inner,
            filter: FrameFilter::default(),
            limiter: None,
            input: vec![0; READ_BUFFER_BYTES].into(),
            output: Vec::new(),
            output_position: 0,
        }
    }

    /// With a `budget`, large bodies are truncated, and the stream is not read while the budget is exceeded.
    pub fn with_budget(self, budget: Option<Arc<ByteBudget>>) -> Self {
        Self { limiter: budget.map(BodyLimiter::new), ..self }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for FilteredStream<S> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut [u8]) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        while this.output_position == this.output.len() {
            if let Some(limiter) = &this.limiter {
                ready!(limiter.budget.poll_capacity(cx))?;
            }
            let count = ready!(Pin::new(&mut this.inner).poll_read(cx, &mut this.input))?;
            if count == 0 {
                return Poll::Ready(Ok(0));
            }
            this.output.clear();
            this.output_position = 0;
            this.filter.process_bytes(&this.input[..count], &mut this.output);
            if let Some(limiter) = &mut this.limiter {
                let frames = std::mem::take(&mut this.output);
                this.output.reserve(frames.len());
                limiter.process_bytes(&frames, &mut this.output);
            }
        }
        let count = io::Read::read(&mut &this.output[this.output_position..], buf)?;
        this.output_position += count;
        Poll::Ready(Ok(count))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for FilteredStream<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.inner).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.inner).poll_write_vectored(cx, bufs)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_flush(cx)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_close(cx)
    }
}
