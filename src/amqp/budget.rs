//! Limits the bytes of the deliveries that one connection has received and the application has not dropped.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::task::{Context, Poll};

use futures_util::task::AtomicWaker;

/// It can be exceeded by one truncated body and one socket read.
const BUDGET_BYTES: usize = 2 << 20;

#[derive(Debug, Default)]
pub struct ByteBudget {
    used_bytes: AtomicUsize,
    is_closed: AtomicBool,
    reader: AtomicWaker,
}

impl ByteBudget {
    /// Call it only for a complete body. The application cannot drop a partial body, so charging one could deadlock.
    pub fn charge(&self, byte_count: usize) {
        self.used_bytes.fetch_add(byte_count, Ordering::SeqCst);
    }

    pub fn release(&self, byte_count: usize) {
        if self.used_bytes.fetch_sub(byte_count, Ordering::SeqCst) > BUDGET_BYTES {
            self.reader.wake();
        }
    }

    /// Makes the reader fail rather than wait. The deliveries that are still queued in lapin are never released.
    pub fn close(&self) {
        self.is_closed.store(true, Ordering::SeqCst);
        self.reader.wake();
    }

    /// Returns `Ready` when the socket may be read.
    pub fn poll_capacity(&self, context: &Context<'_>) -> Poll<io::Result<()>> {
        self.reader.register(context.waker());
        if self.used_bytes.load(Ordering::SeqCst) <= BUDGET_BYTES {
            Poll::Ready(Ok(()))
        } else if self.is_closed.load(Ordering::SeqCst) {
            Poll::Ready(Err(io::ErrorKind::ConnectionAborted.into()))
        } else {
            Poll::Pending
        }
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use super::*;

    #[test]
    fn reader_waits_above_the_budget_and_fails_once_it_is_closed() {
        let (budget, context) = (ByteBudget::default(), Context::from_waker(Waker::noop()));
        budget.charge(BUDGET_BYTES + 1);
        assert!(budget.poll_capacity(&context).is_pending());
        budget.release(1);
        assert!(matches!(budget.poll_capacity(&context), Poll::Ready(Ok(()))));
        budget.charge(1);
        budget.close();
        assert!(matches!(budget.poll_capacity(&context), Poll::Ready(Err(_))));
    }
}
