use dacapo_gguf::{BlockType, Gguf, Metadata, Tensor, Value};

use crate::{assert_says, sample};

fn holding(value: impl Into<Value>) -> Metadata {
    let mut metadata = Metadata::new();
    metadata.insert("key", value);
    metadata
}

#[test]
fn an_integer_is_read_from_any_number_that_is_one() {
    for metadata in [holding(10_u8), holding(10_i16), holding(10_u64), holding(10_f32)] {
        assert_eq!(metadata.require::<usize>("key").unwrap(), 10);
        assert_eq!(metadata.require::<f32>("key").unwrap(), 10.0);
    }
    assert_eq!(holding(vec![1_i32, 2]).require::<Vec<usize>>("key").unwrap(), [1, 2]);
    assert_eq!(holding(vec![1_u8, 0]).require::<Vec<bool>>("key").unwrap(), [true, false]);
}

#[test]
fn a_lossy_reading_names_the_key_and_both_sides() {
    assert_says(holding(-1_i32).get::<u32>("key"), "key should be an integer from 0 to 4294967295 but is -1");
    for value in [Value::F32(2.5), f32::NAN.into(), f64::INFINITY.into(), (1_u64 << 32).into(), "1".into()] {
        assert_says(holding(value).get::<u32>("key"), "should be an integer");
    }
    assert_says(holding(2_u8).get::<bool>("key"), "true or false");
    assert_says(holding(vec![1_u8]).get::<Vec<&str>>("key"), "but is [1]");
}

#[test]
fn only_a_required_key_may_not_be_absent() {
    assert_eq!(Metadata::new().get::<u32>("absent").unwrap(), None);
    assert_says(Metadata::new().require::<u32>("absent"), "lacks the key absent");
}

#[test]
fn values_print_on_one_short_line() {
    let shown: Vec<_> = sample().0.iter().map(|(_, value)| value.to_string()).collect();
    assert_eq!(shown.join(" "), r#""Zoë, 第二版\n" 7 -7 0.5 true ["a", "", "ไทย"] [] [[1, -2], [1, -2]]"#);
    assert_eq!(Value::from(vec![0_u8; 9]).to_string(), "[0, 0, 0, 0, 0, 0, 0, 0, …] (9 elements)");
    assert_eq!(Value::from("é".repeat(61)).to_string(), format!("\"{}\"… (122 bytes)", "é".repeat(60)));
}

#[test]
fn a_mix_is_the_stated_one_or_else_the_commonest_block_type() {
    let tensor = |block_type: BlockType, rows| {
        Tensor::from_f32(block_type.name(), [rows, 32], block_type, &vec![0.0; rows * 32])
    };
    let mix = |metadata: &Metadata| {
        Gguf::new(metadata.clone(), vec![tensor(BlockType::F32, 1), tensor(BlockType::Q8_0, 2)]).mix()
    };
    let mut metadata = Metadata::new();
    assert_eq!(mix(&metadata), "Q8_0");
    metadata.set_mix("q4_k_m");
    assert_eq!((metadata.require::<u32>("general.file_type").unwrap(), &*mix(&metadata)), (15, "Q4_K_M"));
}
