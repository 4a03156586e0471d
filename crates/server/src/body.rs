//! Reading request bodies within limits of size, time and total memory.

use std::sync::Arc;

use axum::body::{Body, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::App;
use crate::engine::Engine;
use crate::error::{ApiError, Result};
use crate::fields::{Field, Reads};
use crate::unsupported::{Scope, refuse_unread};

const MAX_BODY_BYTES: usize = 32 << 20;
const MAX_TOTAL_BYTES: usize = 16 * MAX_BODY_BYTES;
/// Larger bodies take seconds and many times their size, so they are worked on a few at a time.
const SMALL_BODY_BYTES: usize = 1 << 20;
const LARGE_BODIES_AT_ONCE: usize = 2;

pub struct BodyBudget {
    /// Of all bodies that have arrived and are not yet parsed.
    bytes: Arc<Semaphore>,
    large_bodies: Arc<Semaphore>,
}

impl Default for BodyBudget {
    fn default() -> Self {
        let semaphore = |count| Arc::new(Semaphore::new(count));
        Self { bytes: semaphore(MAX_TOTAL_BYTES), large_bodies: semaphore(LARGE_BODIES_AT_ONCE) }
    }
}

impl BodyBudget {
    fn take(&self, bytes: usize) -> Result<OwnedSemaphorePermit> {
        let full =
            |_| ApiError::unavailable("too many large requests are arriving at once; try again shortly");
        self.bytes.clone().try_acquire_many_owned(bytes as u32).map_err(full)
    }

    async fn read(&self, body: Body) -> Result<(Vec<u8>, OwnedSemaphorePermit)> {
        let too_large = || {
            ApiError::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("the body is larger than {} MiB", MAX_BODY_BYTES >> 20),
            )
        };
        if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
            return Err(too_large());
        }
        let (mut bytes, mut share, mut chunks) = (Vec::new(), self.take(0)?, body.into_data_stream());
        while let Some(chunk) = chunks.next().await {
            let chunk =
                chunk.map_err(|error| ApiError::invalid(format!("the body is incomplete: {error}")))?;
            if bytes.len() + chunk.len() > MAX_BODY_BYTES {
                return Err(too_large());
            }
            share.merge(self.take(chunk.len())?);
            bytes.extend_from_slice(&chunk);
        }
        Ok((bytes, share))
    }
}

/// Reads a JSON object and runs `work` on it, away from the threads that carry other clients' streams.
pub async fn with_json<T: Send + 'static>(
    app: &Arc<App>,
    body: Body,
    scopes: &'static [Scope],
    work: impl FnOnce(&App, &Engine, &Field) -> Result<T> + Send + 'static,
) -> Result<T> {
    let timeout = app.options.timeout;
    let late = |_| {
        ApiError::new(StatusCode::REQUEST_TIMEOUT, format!("the body took longer than {timeout:?} to arrive"))
    };
    let (bytes, share) = tokio::time::timeout(timeout, app.bodies.read(body)).await.map_err(late)??;
    let turn = app.bodies.large_bodies.clone().acquire_many_owned((bytes.len() > SMALL_BODY_BYTES).into());
    let (turn, app) = (turn.await, app.clone());
    let task = tokio::task::spawn_blocking(move || {
        let _held = (share, turn);
        let (engine, value, reads) = (app.engine()?, parse(&bytes)?, Reads::default());
        let body = Field::root(&value, &reads);
        let result = work(&app, engine, &body)?;
        refuse_unread(&app, engine, &body, scopes)?;
        Ok(result)
    });
    task.await.map_err(ApiError::internal)?
}

fn parse(bytes: &[u8]) -> Result<Value> {
    match serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)) {
        Ok(object @ Value::Object(_)) => Ok(object),
        Ok(_) => Err(ApiError::invalid("the body must be a JSON object")),
        Err(error) if error.to_string().starts_with("recursion limit") => {
            Err(ApiError::invalid("the body nests 128 levels deep or more"))
        }
        Err(error) => Err(ApiError::invalid(format!("the body is not valid JSON: {error}"))),
    }
}
