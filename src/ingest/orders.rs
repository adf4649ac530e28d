//! Lists the orders in a delivery, for both handling and parking.

use super::decode::body::check_size;
use super::decode::message::visit_bodies;
use crate::amqp::Body;
use crate::amqp::consumer::Delivery;
use crate::domain::OrderId;
use crate::pipeline::Pipeline;

/// Calls `visit` with each order's body, and its id or the reason to park it. `header_error` applies to every order.
pub fn visit_orders(
    pipeline: &Pipeline,
    delivery: &Delivery,
    header_error: Option<&str>,
    mut visit: impl FnMut(Body<'_>, Result<OrderId, String>),
) {
    let message = delivery.get_body();
    if let Err(error) = check_size(message.get_size()) {
        return visit(message, Err(error.to_string()));
    }
    visit_bodies(message.prefix, delivery.get_encoding(), &pipeline.config.message.id_pointer, |body, id| {
        let id = id.and_then(|id| Ok(pipeline.store.mapping.parse_id(&id)?)).map_err(|error| error.to_string());
        visit(Body::parse(body), header_error.map_or(id, |error| Err(error.to_owned())));
    });
}
