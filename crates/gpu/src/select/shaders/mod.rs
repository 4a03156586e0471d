//! Sizes the Vulkan shaders that have no twin among the kernels: the products with weights, and attention.

pub mod attention;
pub mod products;
