//! A step's timed tasks in Chrome's trace event format, which Perfetto opens.

use std::time::Duration;

use dacapo::Task;
use serde_json::{Value, json};

/// The tasks lie end to end on a track named `title`, above a counter of their bandwidth.
pub fn trace(device: &str, title: &str, tasks: &[Task]) -> Value {
    let micros = |time: Duration| time.as_nanos() as f64 / 1e3;
    let name = |kind, name| json!({"ph": "M", "pid": 1, "tid": 1, "name": kind, "args": {"name": name}});
    let bandwidth = |at, rate: f64| json!({"ph": "C", "pid": 1, "name": "bandwidth", "ts": micros(at), "args": {"GB/s": rate}});
    let (mut events, mut now) =
        (vec![name("process_name", device), name("thread_name", title)], Duration::ZERO);
    for (number, task) in (1..).zip(tasks) {
        let time = task.time.unwrap_or_default();
        let rate = if time.is_zero() { 0.0 } else { task.bytes as f64 / time.as_nanos() as f64 };
        events.push(json!({
            "ph": "X", "pid": 1, "tid": 1, "name": task.detail, "ts": micros(now), "dur": micros(time),
            "args": {"task": number, "operations": task.operations.join("+"), "bytes": task.bytes, "GB/s": rate},
        }));
        events.push(bandwidth(now, rate));
        now += time;
    }
    events.push(bandwidth(now, 0.0));
    json!({"displayTimeUnit": "ns", "traceEvents": events})
}
