//! Named arrays of weights.

use crate::block::BlockType;
use crate::bytes::Bytes;

#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    pub name: String,
    /// Outermost first. Blocks run along the last axis and never span two rows.
    pub shape: Vec<usize>,
    pub block_type: BlockType,
    pub data: Bytes,
}

impl Tensor {
    /// Panics unless `values` fill `shape` with whole blocks.
    pub fn from_f32(
        name: impl Into<String>,
        shape: impl Into<Vec<usize>>,
        block_type: BlockType,
        values: &[f32],
    ) -> Self {
        let shape = shape.into();
        let mut data = vec![0; block_type.bytes_for(shape.iter().product())];
        block_type.encode(values, &mut data);
        Self { name: name.into(), shape, block_type, data: data.into() }
    }

    pub fn to_f32(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.weight_count()];
        self.block_type.decode(&self.data, &mut values);
        values
    }

    pub fn weight_count(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn info(&self) -> TensorInfo {
        TensorInfo { name: self.name.clone(), shape: self.shape.clone(), block_type: self.block_type }
    }
}

/// What a file's header says of a tensor.
#[derive(Clone, Debug, PartialEq)]
pub struct TensorInfo {
    pub name: String,
    /// Outermost first.
    pub shape: Vec<usize>,
    pub block_type: BlockType,
}

impl TensorInfo {
    pub fn byte_len(&self) -> usize {
        self.block_type.bytes_for(self.shape.iter().product())
    }
}
