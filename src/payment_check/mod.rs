//! Sends due orders to the shop's payment check, outside any transaction, and stores its responses in their timers.

mod client;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::Result;
use crate::db::LockWait;
use crate::domain::OrderId;
use crate::domain::Time;
use crate::domain::event::Field;
use crate::domain::policy::Decision;
use crate::domain::timer::{Lane, PaymentCheckResult, State, compute_backoff};
use crate::domain::trigger::Trigger;
use crate::pipeline::Pipeline;
use crate::pipeline::schedule::PolledSchedule;
use crate::processor::{EvaluationRequest, LockTimeoutPolicy};
use crate::storage::log::{self, Entry, Kind};
use crate::storage::state;
use crate::storage::timers::{self, DueTimerLock};
pub use client::PaymentCheck;
use client::PaymentDecision;

/// How long other workers skip an order whose request is in flight. It is renewed until the response arrives.
const LEASE_DURATION: Duration = Duration::from_secs(4);
const MAX_BACKOFF: Duration = Duration::from_secs(14);

struct Reply {
    id: OrderId,
    /// An answer holds only for a deadline that had passed by then.
    requested_at: Time,
    decision: Result<PaymentDecision, String>,
}

struct CheckScheduler {
    pipeline: Arc<Pipeline>,
    check: PaymentCheck,
    requests: JoinSet<Reply>,
    pending_ids: HashSet<OrderId>,
    /// How many rounds of requests in a row have all failed, and when the next may start.
    failure_count: u32,
    resume_at: Instant,
}

pub async fn run(pipeline: Arc<Pipeline>, check: PaymentCheck) -> Result<()> {
    let (mut schedules, mut retry) = (pipeline.poller.subscribe(), pipeline.start_retry("preparing the payment check"));
    let (requests, pending_ids) = Default::default();
    let mut scheduler = CheckScheduler {
        pipeline: pipeline.clone(),
        check,
        requests,
        pending_ids,
        failure_count: 0,
        resume_at: Instant::now(),
    };
    let mut renewal = tokio::time::interval(LEASE_DURATION / 4);
    renewal.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let (mut has_more, mut idle_schedules) = (false, pipeline.poller.subscribe());
    let has_no_order = |schedule: &PolledSchedule| schedule.snapshot.next_runs[Lane::PaymentCheck as usize].is_none();
    loop {
        let (is_stopping, capacity, resume_at) =
            (pipeline.stop.is_cancelled(), scheduler.get_capacity(), scheduler.resume_at);
        let due = async {
            tokio::time::sleep_until(resume_at).await;
            if !has_more {
                schedules.wait_for_snapshot(|schedule| schedule.is_due(Lane::PaymentCheck)).await;
            }
        };
        tokio::select! {
            Some(reply) = scheduler.requests.join_next() => {
                let replies = [reply].into_iter().chain(std::iter::from_fn(|| scheduler.requests.try_join_next()));
                let replies: Vec<_> = replies.map(|reply| reply.expect("a request does not panic")).collect();
                scheduler.handle_replies(&replies).await;
            }
            _ = renewal.tick(), if !scheduler.pending_ids.is_empty() => drop(retry.handle_result(scheduler.renew_leases().await).await),
            () = due, if !is_stopping && capacity > 0 => has_more = retry.handle_result(scheduler.start_requests(capacity).await).await == Some(capacity),
            // Once no order waits for the check, nothing would show that it works again.
            _ = idle_schedules.wait_for_snapshot(has_no_order), if !is_stopping && scheduler.failure_count > 0 && scheduler.requests.is_empty() => {
                (scheduler.failure_count, scheduler.resume_at) = (0, Instant::now());
                pipeline.status.metrics.payment_check_up.set(1);
            }
            () = pipeline.stop.cancelled(), if !is_stopping => {}
            else => return Ok(()),
        }
        pipeline.poller.request_poll();
    }
}

impl CheckScheduler {
    /// While the check is down, one request at a time probes it.
    fn get_capacity(&self) -> usize {
        let max_requests =
            if self.failure_count > 0 { 1 } else { self.pipeline.config.payment_check.concurrency.get().into() };
        usize::saturating_sub(max_requests, self.requests.len())
    }

    /// Claims up to `capacity` orders, and sends a request for those that are still due and unpaid. Returns how many it claimed.
    async fn start_requests(&mut self, capacity: usize) -> Result<usize> {
        let Pipeline { store, processor, .. } = &*self.pipeline;
        // Orders that the shop never answers for must not keep the check in backoff for all the others.
        let lock = if self.failure_count > 0 { DueTimerLock::FewestAttemptsFirst } else { DueTimerLock::OldestFirst };
        let (ids, now) = store
            .db
            .write(async |conn| {
                let now = state::read_clock(conn).await?.now;
                let ids = timers::find_due(conn, Lane::PaymentCheck, now, capacity, lock).await?;
                timers::lease(conn, &Vec::from_iter(&ids), now + LEASE_DURATION).await?;
                Ok((ids, now))
            })
            .await?;

        let requests: Vec<_> = ids.into_iter().map(|id| EvaluationRequest::new(id, Trigger::PaymentCheck)).collect();
        for result in processor.process_batch(&requests, LockTimeoutPolicy::Short).await? {
            if let (Decision::Wait(timer), Some(row)) = (&result.decision, result.lookup.as_row())
                && timer.schedule.state == State::CheckingPayment
                && self.pending_ids.insert(result.id.clone())
            {
                let mut body = row.get_event_fields(&store.mapping);
                body.0.insert(0, ("order_id", Field::Text(Some(&result.id))));
                let body = serde_json::to_string(&body).expect("fields serialize");
                let (check, id) = (self.check.clone(), result.id.clone());
                self.requests.spawn(async move {
                    Reply { id, requested_at: now, decision: check.request_decision(body, now).await }
                });
            }
        }
        Ok(requests.len())
    }

    async fn renew_leases(&self) -> Result<()> {
        let db = &self.pipeline.store.db;
        db.write(async |conn| {
            let now = state::read_clock(conn).await?.now;
            let ids: Vec<_> = self.pending_ids.iter().collect();
            let unlocked = timers::read(conn, &ids, Some(LockWait::SkipLocked)).await?;
            let ids: Vec<_> = ids.into_iter().zip(unlocked).filter_map(|(id, timer)| timer.and(Some(id))).collect();
            timers::lease(conn, &ids, now + LEASE_DURATION).await
        })
        .await
    }

    async fn handle_replies(&mut self, replies: &[Reply]) {
        self.update_backoff(replies);
        self.pipeline
            .start_retry("storing the payment check's answers")
            .run_until_success(|| self.store_replies(replies))
            .await;
        let answered = replies.iter().filter(|reply| reply.decision.is_ok());
        let requests: Vec<_> =
            answered.map(|reply| EvaluationRequest::new(reply.id.clone(), Trigger::PaymentCheck)).collect();
        self.pipeline
            .start_retry("evaluating orders")
            .run_until_success(|| self.pipeline.processor.process_batch(&requests, LockTimeoutPolicy::Short))
            .await;
        for reply in replies {
            self.pending_ids.remove(&reply.id);
        }
    }

    /// Applies one shared backoff while every request fails.
    fn update_backoff(&mut self, replies: &[Reply]) {
        let answered = replies.iter().any(|reply| reply.decision.is_ok());
        match (&replies[0].decision, self.failure_count) {
            (Err(error), 0) if !answered => {
                tracing::warn!(error, "the payment check is failing. Due orders wait for it")
            }
            (_, 1..) if answered => tracing::info!("the payment check has recovered"),
            _ => {}
        }
        if answered {
            (self.failure_count, self.resume_at) = (0, Instant::now());
        } else if self.resume_at <= Instant::now() {
            self.resume_at = Instant::now() + compute_backoff(self.failure_count, MAX_BACKOFF);
            self.failure_count += 1;
        }
        self.pipeline.status.metrics.payment_check_up.set(answered.into());
    }

    /// An answer whose timer another transaction holds is dropped. The request is repeated when its lease ends.
    async fn store_replies(&self, replies: &[Reply]) -> Result<()> {
        let db = &self.pipeline.store.db;
        db.write(async |conn| {
            let now = state::read_clock(conn).await?.now;
            let ids: Vec<_> = replies.iter().map(|reply| &reply.id).collect();
            let stored = timers::read(conn, &ids, Some(LockWait::SkipLocked)).await?;
            let (mut changed, mut entries) = (Vec::new(), Vec::new());
            for (Reply { id, requested_at, decision }, timer) in replies.iter().zip(stored) {
                let Some(mut timer) = timer else { continue };
                match decision {
                    Ok(PaymentDecision::Release) => {
                        timer.answer = timer
                            .answer
                            .filter(|(answer, _)| *answer == PaymentCheckResult::Paid)
                            .or(Some((PaymentCheckResult::Release, *requested_at)))
                    }
                    Ok(PaymentDecision::Paid) => timer.answer = Some((PaymentCheckResult::Paid, *requested_at)),
                    Ok(wait) => {
                        timer.facts.not_before =
                            timer.facts.not_before.max(wait.get_wait_duration().map(|wait| now + wait))
                    }
                    Err(_) if timer.schedule.state != State::CheckingPayment => continue,
                    Err(error) => {
                        let schedule = &mut timer.schedule;
                        schedule.reason = Some(format!("the payment check failed: {error}"));
                        schedule.next_run_at = now + compute_backoff(schedule.attempt_count, MAX_BACKOFF);
                        schedule.attempt_count += 1;
                    }
                }
                entries.extend(decision.as_ref().map(|decision| Entry::new(id, Kind::Answered, decision)));
                changed.push((id, timer));
            }
            timers::update(conn, &changed.iter().map(|(id, timer)| (*id, timer)).collect::<Vec<_>>()).await?;
            log::append(conn, now, entries).await
        })
        .await
    }
}
