//! Judges a back end's gradients by finite differences of the reference's loss.

use std::sync::Arc;

use crate::nmse::nmse;
use dacapo_graph::{Backend, Batch, Example, Graph, Reference, Result, TrainingState};

const DIRECTIONS: usize = 8;
/// The step of the finite differences, relative to each parameter's typical value. A smaller one is lost in f32's
/// rounding, and a larger one in the loss's curvature.
const NUDGE: f32 = 1e-3;

/// The largest of these NMSEs: of the losses and of each parameter's gradient against the reference's,
/// and of the slopes along random directions against central differences.
pub fn gradient_error(backend: &dyn Backend, graph: Arc<Graph>, examples: &[Example]) -> Result<f64> {
    let (batch, tokens) =
        (Batch(examples), examples.iter().map(|example| example.tokens.len()).sum::<usize>());
    // With room to spare, as most steps have.
    let (mut trainer, mut reference) =
        (backend.trainer(graph.clone(), tokens + 3)?, Reference.trainer(graph.clone(), tokens)?);
    let of_losses = nmse(&trainer.step(batch, None)?, &reference.step(batch, None)?);
    let (got, start) = (trainer.state()?.gradients, reference.state()?);
    // A gradient may be all zeros only if some parameter is. It then has no NMSE, and must match exactly.
    let has_zeros =
        graph.parameter_ranges().any(|(_, range)| start.values[range].iter().all(|&value| value == 0.0));
    let pairs = graph.parameter_ranges().map(|(_, range)| (&got[range.clone()], &start.gradients[range]));
    let of_parameters =
        pairs.filter(|(got, want)| !has_zeros || got != want).map(|(got, want)| nmse(got, want));

    let (mut rng, mut slopes, mut differences) = (fastrand::Rng::with_seed(4), Vec::new(), Vec::new());
    for _ in 0..DIRECTIONS {
        let mut direction = Vec::new();
        for (_, range) in graph.parameter_ranges() {
            let typical =
                start.values[range.clone()].iter().map(|value| value.abs()).sum::<f32>() / range.len() as f32;
            direction.extend(range.map(|_| if rng.bool() { NUDGE * typical } else { -NUDGE * typical }));
        }
        let mut loss_at = |sign: f32| -> Result<f64> {
            let values =
                start.values.iter().zip(&direction).map(|(value, nudge)| value + sign * nudge).collect();
            reference.restore(TrainingState { values, ..start.clone() })?;
            Ok(reference.losses(batch)?.into_iter().map(f64::from).sum())
        };
        differences.push(((loss_at(1.0)? - loss_at(-1.0)?) / 2.0) as f32);
        slopes.push(got.iter().zip(&direction).map(|(gradient, nudge)| gradient * nudge).sum());
    }
    Ok(of_parameters.chain([of_losses, nmse(&slopes, &differences)]).fold(0.0, f64::max))
}
