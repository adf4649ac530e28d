//! A reading of the database's clock, used to timestamp messages.

use std::time::{Duration, Instant};

use super::state;
use crate::Result;
use crate::db::Conn;
use crate::domain::Time;
use crate::domain::pause::Clock;

#[derive(Debug, Clone, Copy)]
pub struct ClockReading {
    pub clock: Clock,
    pub round_trip: Duration,
    requested_at: Instant,
}

impl ClockReading {
    pub async fn read(conn: &mut Conn<'_>) -> Result<Self> {
        let requested_at = Instant::now();
        Ok(Self { clock: state::read_clock(conn).await?, round_trip: requested_at.elapsed(), requested_at })
    }

    /// Converts an earlier local `instant` to database time. The clock was read after `requested_at`, so the result is
    /// never too early.
    pub fn to_database_time(self, instant: Instant) -> Time {
        self.clock.now - self.requested_at.duration_since(instant)
    }
}
