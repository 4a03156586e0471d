//! Room for the libraries that compile by recursion, as deep as their input is long.

/// Only what is touched costs memory.
const STACK_BYTES: usize = 256 << 20;

/// Runs `compile` on a thread of its own. The error says why that gave no result.
pub(crate) fn on_large_stack<T: Send>(compile: impl FnOnce() -> T + Send) -> Result<T, String> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, compile);
        thread.map_err(|error| error.to_string())?.join().map_err(|_| "its compiler failed".into())
    })
}
