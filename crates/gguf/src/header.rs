//! The layout of one file: magic, version, counts, keys, tensor table, then aligned data.

use crate::block::BlockType;
use crate::bytes::Bytes;
use crate::error::Problem;
use crate::metadata::Metadata;
use crate::reader::Reader;
use crate::tensor::{Tensor, TensorInfo};
use crate::value::write_string;
use crate::value::{Value, ValueType};
use crate::{foreign, limits};

const MAGIC: &[u8; 4] = b"GGUF";
const VERSION: u32 = 3;
const DEFAULT_ALIGNMENT: usize = 32;

pub fn parse(bytes: &Bytes) -> Result<(Metadata, Vec<Tensor>), Problem> {
    if bytes.is_empty() {
        return Err(Problem::Empty);
    }
    if !bytes.starts_with(MAGIC) && !MAGIC.starts_with(bytes) {
        return Err(foreign::identify(bytes));
    }
    let mut reader = Reader::new(bytes);
    reader.take(MAGIC.len())?;
    match reader.u32()? {
        2..=VERSION => {}
        version if (1..=VERSION).contains(&version.swap_bytes()) => return Err(Problem::BigEndian),
        version => return Err(Problem::Version(version)),
    }
    let tensor_count = reader.count("the tensor count", limits::TENSORS)?;
    let key_count = reader.count("the key count", limits::KEYS)?;

    let metadata = read_keys(&mut reader, key_count)?;
    let table: Vec<_> = (0..tensor_count).map(|_| read_entry(&mut reader)).collect::<Result<_, _>>()?;
    let alignment = alignment(&metadata)?;
    let data_start = reader.position().next_multiple_of(alignment);

    let locate = |(info, offset): (TensorInfo, usize)| {
        if !offset.is_multiple_of(alignment) {
            return Err(Problem::Damaged(format!(
                "tensor {} is not aligned to {alignment} bytes",
                info.name
            )));
        }
        let start = data_start.saturating_add(offset);
        let end = start.saturating_add(info.byte_len());
        let TensorInfo { name, shape, block_type } = info;
        if end > bytes.len() {
            return Err(Problem::Truncated { size: bytes.len(), within: format!("tensor {name}") });
        }
        Ok(Tensor { name, shape, block_type, data: bytes.slice(start..end) })
    };
    let tensors: Vec<_> = table.into_iter().map(locate).collect::<Result<_, _>>()?;
    // Tensors that shared their data would let a small file take any amount of memory.
    if tensors.iter().try_fold(bytes.len(), |left, tensor| left.checked_sub(tensor.data.len())).is_none() {
        return Err(Problem::Damaged("its tensors overlap".into()));
    }
    Ok((metadata, tensors))
}

fn read_keys(reader: &mut Reader, count: usize) -> Result<Metadata, Problem> {
    let mut metadata = Metadata::new();
    for _ in 0..count {
        let key = reader.name()?;
        let value = Value::read(ValueType::read(reader)?, reader)?;
        if metadata.insert(key, value).is_some() {
            return Err(Problem::Damaged(format!("the key {key} appears twice")));
        }
    }
    Ok(metadata)
}

/// One row of the tensor table, with the offset of its data.
fn read_entry(reader: &mut Reader) -> Result<(TensorInfo, usize), Problem> {
    let name = reader.name()?.to_owned();
    let rank =
        Problem::check_limit("a tensor's number of dimensions", reader.u32()?.into(), limits::DIMENSIONS)?;
    let mut shape = vec![0; rank];
    for size in shape.iter_mut().rev() {
        *size = reader.count("a tensor's dimension", limits::TENSOR_LEN)?;
    }
    let weights = shape.iter().fold(1_u64, |product, &size| product.saturating_mul(size.max(1) as u64));
    Problem::check_limit("a tensor's number of weights", weights, limits::TENSOR_LEN)?;

    let block_type = match BlockType::from_id(reader.u32()?) {
        Ok(block_type) => block_type,
        Err(found) => return Err(Problem::BlockType { tensor: name, found }),
    };
    let row = shape.last().copied().unwrap_or(1);
    if !row.is_multiple_of(block_type.block_len()) {
        return Err(Problem::Damaged(format!(
            "tensor {name}'s rows of {row} are not whole {block_type} blocks"
        )));
    }
    let offset = reader.count("a tensor's offset", u64::MAX)?;
    Ok((TensorInfo { name, shape, block_type }, offset))
}

pub fn alignment(metadata: &Metadata) -> Result<usize, Problem> {
    match metadata.get::<u64>("general.alignment") {
        Ok(None) => Ok(DEFAULT_ALIGNMENT),
        Ok(Some(bytes)) if bytes.is_power_of_two() => {
            Problem::check_limit("the alignment", bytes, limits::ALIGNMENT)
        }
        _ => Err(Problem::Damaged("general.alignment is not a power of two".into())),
    }
}

/// Everything that precedes the data of `tensors`, padding included.
pub fn encode(metadata: &Metadata, tensors: &[TensorInfo], alignment: usize) -> Vec<u8> {
    let mut out = MAGIC.to_vec();
    out.extend(VERSION.to_le_bytes());
    out.extend((tensors.len() as u64).to_le_bytes());
    out.extend((metadata.iter().len() as u64).to_le_bytes());
    for (key, value) in metadata.iter() {
        write_string(key, &mut out);
        out.extend((value.value_type() as u32).to_le_bytes());
        value.write(&mut out);
    }
    let mut offset = 0;
    for tensor in tensors {
        write_string(&tensor.name, &mut out);
        out.extend((tensor.shape.len() as u32).to_le_bytes());
        out.extend(tensor.shape.iter().rev().flat_map(|&size| (size as u64).to_le_bytes()));
        out.extend(tensor.block_type.id().to_le_bytes());
        out.extend((offset as u64).to_le_bytes());
        offset += tensor.byte_len().next_multiple_of(alignment);
    }
    out.resize(out.len().next_multiple_of(alignment), 0);
    out
}
