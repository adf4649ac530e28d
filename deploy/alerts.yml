# Prometheus alert rules. The gauges that come from the database are the same on every worker, hence the max().
# Each alert has the label `pipeline`, unless its process has one pipeline without a name.
groups:
  - name: order-release
    rules:
      - alert: OrderReleaseNoWorker
        expr: absent(order_release_database_up == 1)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: No worker is running with a reachable database, so no order is being released.
      - alert: OrderReleasePipelineDown
        expr: max by (pipeline) (order_release_database_up) == 0 and on () order_release_database_up == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: No worker reaches the database of {{ $labels.pipeline }}, so its orders are not being released.
      - alert: OrderReleaseNotSubscribed
        expr: max by (pipeline) (order_release_subscribed) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No worker is consuming messages. Only orders with a deadline already in the database are released.
      - alert: OrderReleaseStopped
        expr: order_release_releasing_stopped == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot release orders. Its /readyz reports the cause."
      - alert: OrderReleaseOverdue
        expr: max by (pipeline) (order_release_oldest_overdue_seconds) > 120 and max by (pipeline) (order_release_paused) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: An unpaid order has been overdue for {{ $value | humanizeDuration }}. `order-release audit` lists them.
      - alert: OrderReleasePaymentCheckDown
        expr: min by (pipeline) (order_release_payment_check_up) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: The payment check is failing, so due orders are not being released.
      - alert: OrderReleaseSweepFailing
        expr: min by (pipeline) (increase(order_release_sweep_failures_total[2m])) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: The sweep keeps failing, so orders without a message are not found. The worker's log has the error.
      - alert: OrderReleaseLate
        expr: histogram_quantile(0.99, sum by (pipeline, le) (rate(order_release_lateness_seconds_bucket[10m]))) > 5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The 99th percentile of release lateness is above 5 seconds.
      - alert: OrderReleaseParked
        expr: max by (pipeline) (order_release_parked) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} orders or messages are parked and need an operator. See `order-release parked list`."
      - alert: OrderReleaseEventsUnsent
        expr: max by (pipeline) (min_over_time(order_release_unsent_events[5m])) > 1000 or max by (pipeline) (min_over_time(order_release_unsent_events[30m])) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The broker is not confirming order.released events.
      - alert: OrderReleaseEventsFailing
        expr: max by (pipeline) (order_release_events_failing) == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: No queue is bound for order.released events, or a subscriber's queue is full. `order-release status` has the error.
      - alert: OrderReleaseDestinationFailing
        expr: max by (pipeline, destination) (order_release_outbox_failing{destination!="amqp"}) == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: Deliveries to {{ $labels.destination }} are failing. `order-release status` has the error.
      - alert: OrderReleaseDestinationBacklog
        expr: max by (pipeline, destination) (order_release_outbox_oldest_pending_seconds) > 120
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: An entry for {{ $labels.destination }} has been pending for {{ $value | humanizeDuration }}.
      - alert: OrderReleaseImplausibleDeadlines
        expr: max by (pipeline) (max_over_time(order_release_implausible_deadlines[10m])) > 0
        labels: { severity: critical }
        annotations:
          summary: Orders have deadlines earlier than their creation time. Check database.time_zone and orders.deadline.
      - alert: OrderReleasePaused
        expr: max by (pipeline) (order_release_paused) == 1
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: Releasing has been paused for an hour. Run `order-release resume` to continue.
