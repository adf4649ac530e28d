//! The three queues. A message expires only at the head of its queue, as in RabbitMQ.

use std::collections::VecDeque;

use crate::domain::signal::SignalKind;

#[derive(Debug, Clone, Copy)]
pub struct Message {
    pub id: usize,
    pub ttl: i64,
    pub published_at: i64,
}

#[derive(Default)]
pub struct Broker {
    delay_queue: VecDeque<Message>,
    pub watch_queue: VecDeque<Message>,
    pub release_queue: VecDeque<(Message, SignalKind)>,
}

impl Broker {
    pub fn publish(&mut self, message: Message) {
        self.delay_queue.push_back(message);
        self.watch_queue.push_back(message);
    }

    pub fn expire_messages(&mut self, now: i64) {
        for (queue, kind) in
            [(&mut self.delay_queue, SignalKind::Expiry), (&mut self.watch_queue, SignalKind::WatchExpiry)]
        {
            while let Some(message) = queue.pop_front_if(|message| message.published_at + message.ttl <= now) {
                self.release_queue.push_back((message, kind));
            }
        }
    }
}
