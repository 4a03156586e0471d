//! The kernels of layers that carry a state from token to token.

mod convolution;
mod delta_chunk;
mod delta_net;
mod state;

pub use convolution::convolution;
pub use delta_net::delta_net;
