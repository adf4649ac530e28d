//! How a message reached the worker, and so what it says about its order's deadline.

use std::time::Duration;

use super::headers::{Death, TimeHeaders};
use crate::amqp::shadow::is_shadow_queue;
use crate::amqp::topology::QUEUE_TTL;
use crate::config::Config;
use crate::domain::signal::{DeadlineHint, SignalKind};
use crate::domain::trigger::Trigger;
use crate::domain::{DEFAULT_WINDOW, MAX_WINDOW, Time};

/// The queue that a delivery came from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Release,
    Watch,
}

/// The parts of a delivery that show its route and its window.
#[derive(Debug, Clone, Default)]
pub struct Route<'a> {
    pub exchange: &'a str,
    pub key: &'a str,
    pub expiration: Option<&'a str>,
    pub timestamp: Option<Time>,
    pub headers: TimeHeaders<'a>,
}

#[derive(Debug, Clone, Copy)]
pub struct Router<'a> {
    pub config: &'a Config,
    pub owns_delay_queue: bool,
    /// The window of a message without a TTL on a shop's delay queue, unless `release.default_window` is set.
    pub fallback_window: Option<Duration>,
}

impl Route<'_> {
    /// The error of a malformed header, unless the message states a time in another way.
    pub fn get_header_error(&self) -> Option<&str> {
        let TimeHeaders { delay, delivery_time, malformed, death } = &self.headers;
        let has_ttl = self.expiration.or(death.and_then(|death| death.expiration)).is_some();
        malformed.as_deref().filter(|_| !has_ttl && delay.is_none() && delivery_time.is_none())
    }

    /// An error if the message is one of the worker's reminders. As an order-created message, it would move the deadline.
    pub fn get_reminder_error(&self, config: &Config) -> Option<String> {
        config.is_reminder_routing_key(self.key).then(|| {
            let Self { exchange, key, .. } = self;
            format!(
                "it is a reminder: a queue of the worker is bound to exchange {exchange:?} with a key that matches \
                 event.reminder_routing_key {key:?}. Remove that binding"
            )
        })
    }

    /// The longer of `expiration` and the delay header. With only an absolute time, it is zero.
    fn get_stated_window(&self, expiration: Option<&str>) -> Option<Duration> {
        parse_ttl(expiration).max(self.headers.delay).or(self.headers.delivery_time.map(|_| Duration::ZERO))
    }
}

impl Router<'_> {
    pub fn classify(&self, source: Source, route: &Route<'_>) -> (Trigger, DeadlineHint) {
        let broker = &self.config.broker;
        let has_create_route = (route.exchange, route.key) == (&broker.exchange, &broker.create_key);
        let has_release_route = route.key == &*broker.release_key || route.exchange.is_empty();
        let stated = route.get_stated_window(route.expiration);
        let announcement = DeadlineHint::new(SignalKind::Announcement, stated.or(self.get_default_window()));
        let (trigger, hint) = match route.headers.death {
            _ if source == Source::Watch => (Trigger::Timer, announcement),
            _ if has_create_route => (Trigger::Misrouted, announcement),
            // The TTL of a producer's own queue is the window, as on a delay queue that the shop declared.
            Some(death) if has_release_route && death.reason == "expired" && self.is_producer_queue(death.queue) => {
                let router = Self { owns_delay_queue: false, fallback_window: None, ..*self };
                let hint = router.classify_dead_letter(route, death);
                (Trigger::DeadLetter, DeadlineHint { published_at: route.timestamp, ..hint })
            }
            Some(death) => (Trigger::DeadLetter, self.classify_dead_letter(route, death)),
            None if !has_release_route => (Trigger::Misrouted, announcement),
            None if stated.is_some_and(|window| !window.is_zero()) => (Trigger::Direct, announcement),
            None => (Trigger::Direct, DeadlineHint::new(SignalKind::Direct, None)),
        };
        let has_ttl = parse_ttl(route.expiration).is_some();
        (trigger, DeadlineHint { has_ttl, delivery_time: route.headers.delivery_time, ..hint })
    }

    /// `queue` is empty if `x-death` has no readable queue name.
    fn is_producer_queue(&self, queue: &str) -> bool {
        let broker = &self.config.broker;
        let own_queues: [&str; 3] = [&broker.delay_queue, &broker.watch_queue, &broker.release_queue];
        !queue.is_empty() && !own_queues.into_iter().any(|own| queue == own || is_shadow_queue(queue, own))
    }

    fn classify_dead_letter(&self, route: &Route<'_>, death: Death<'_>) -> DeadlineHint {
        let watch_queue = &*self.config.broker.watch_queue;
        let is_watch_copy = death.queue == watch_queue || is_shadow_queue(death.queue, watch_queue);
        let window = route.get_stated_window(death.expiration).or(self.get_default_window());
        let queue_ttl = (self.owns_delay_queue || is_watch_copy).then_some(QUEUE_TTL);
        // The longest that the message can have stayed in its queue, as far as that is visible.
        let max_queue_time = parse_ttl(death.expiration).into_iter().chain(queue_ttl).min();
        let has_expired = death.reason == "expired"
            && max_queue_time.is_none_or(|max_queue_time| window.is_some_and(|window| window <= max_queue_time));
        let kind = match (is_watch_copy, has_expired) {
            (true, true) => SignalKind::WatchExpiry,
            (true, false) => SignalKind::Announcement,
            (false, true) => SignalKind::Expiry,
            (false, false) => SignalKind::Eviction,
        };
        DeadlineHint::new(kind, window)
    }

    fn get_default_window(&self) -> Option<Duration> {
        let configured = self.config.release.default_window.map(|window| window.0);
        configured.or(self.owns_delay_queue.then_some(DEFAULT_WINDOW)).or(self.fallback_window)
    }
}

fn parse_ttl(expiration: Option<&str>) -> Option<Duration> {
    Some(Duration::from_millis(expiration?.parse().ok()?).min(MAX_WINDOW))
}

#[cfg(test)]
mod tests {
    use super::*;
    use SignalKind::*;

    const SECOND: Duration = Duration::from_secs(1);
    const HOUR: Duration = Duration::from_hours(1);

    fn make_published(key: &'static str, expiration: Option<&'static str>) -> Route<'static> {
        Route { exchange: "order-event-exchange", key, expiration, ..Route::default() }
    }

    fn make_dead_letter(reason: &'static str, queue: &'static str, expiration: Option<&'static str>) -> Route<'static> {
        let headers = TimeHeaders { death: Some(Death { reason, queue, expiration }), ..TimeHeaders::default() };
        Route { headers, ..make_published("order.release.order", None) }
    }

    fn add_delay(mut route: Route<'static>, delay: Duration) -> Route<'static> {
        route.headers.delay = Some(delay);
        route
    }

    #[test]
    fn only_an_expiry_or_a_direct_message_without_a_delay_says_that_the_window_is_over() {
        let config = Config::from_toml("").unwrap();
        let (delay, watch, release) = ("order.delay.queue", "order.watch.queue", "order.release.order");
        for (owns_delay_queue, route, kind, window) in [
            (true, make_dead_letter("expired", delay, Some("1000")), Expiry, Some(SECOND)),
            (true, make_dead_letter("expired", watch, Some("1000")), WatchExpiry, Some(SECOND)),
            (true, make_dead_letter("expired", "order.watch.queue.shadow.0a", Some("1000")), WatchExpiry, Some(SECOND)),
            (true, make_dead_letter("maxlen", delay, Some("1000")), Eviction, Some(SECOND)),
            (true, make_dead_letter("expired", delay, None), Expiry, Some(DEFAULT_WINDOW)),
            (true, make_dead_letter("expired", delay, Some("172800000")), Eviction, Some(QUEUE_TTL * 2)),
            (true, make_dead_letter("expired", watch, Some("172800000")), Announcement, Some(QUEUE_TTL * 2)),
            (true, add_delay(make_dead_letter("expired", delay, Some("1000")), HOUR), Eviction, Some(HOUR)),
            (false, make_dead_letter("expired", delay, Some("172800000")), Expiry, Some(QUEUE_TTL * 2)),
            (false, make_dead_letter("expired", delay, None), Expiry, None),
            (false, make_dead_letter("rejected", delay, None), Eviction, None),
            (false, make_dead_letter("expired", watch, None), Announcement, None),
            (true, make_dead_letter("expired", "delay_1000", None), Expiry, None),
            (true, make_dead_letter("expired", "delay_1000", Some("172800000")), Expiry, Some(QUEUE_TTL * 2)),
            (true, make_dead_letter("maxlen", "delay_1000", None), Eviction, Some(DEFAULT_WINDOW)),
            (true, make_dead_letter("expired", "order.watch.queue.shadow.0a", None), WatchExpiry, Some(DEFAULT_WINDOW)),
            (true, make_dead_letter("expired", "", None), Expiry, Some(DEFAULT_WINDOW)),
            (true, make_published(release, None), Direct, None),
            (true, make_published(release, Some("1000")), Announcement, Some(SECOND)),
            (true, add_delay(make_published(release, Some("1000")), HOUR), Announcement, Some(HOUR)),
            (true, add_delay(make_published(release, None), Duration::ZERO), Direct, None),
            (true, make_published("order.create.order", Some("1000")), Announcement, Some(SECOND)),
            (true, make_published("order.create.gift", Some("1000")), Announcement, Some(SECOND)),
        ] {
            let (_, hint) =
                Router { config: &config, owns_delay_queue, fallback_window: None }.classify(Source::Release, &route);
            assert_eq!((hint.kind, hint.window, hint.has_ttl), (kind, window, route.expiration.is_some()), "{route:?}");
        }
    }

    #[test]
    fn an_explicit_default_window_holds_on_a_shops_own_queue() {
        let config = Config::from_toml("release.default_window = '1s'").unwrap();
        let (_, hint) = Router { config: &config, owns_delay_queue: false, fallback_window: None }
            .classify(Source::Watch, &Route::default());
        assert_eq!((hint.kind, hint.window), (Announcement, Some(SECOND)));
    }
}
