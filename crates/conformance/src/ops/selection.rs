//! The cases that `dacapo report` runs. On a GPU most of a case's time is compilation, so they are few.
//!
//! A test of the GPU back end holds them to every kernel, with every block type, that all the cases reach.

/// A case is chosen if its name holds one of these.
pub const MARKS: &[&str] = &[
    // Every block type, as a table and as a matrix.
    "GET_ROWS(",
    ",m=4096,k=1024,",
    // Ragged sizes, fused GEMMs and experts.
    "MUL_MAT(type_a=q4_K,m=333,",
    "MUL_MAT(type_a=q4_K,m=90,",
    "MUL_MAT(type_a=q4_K,m=48,k=256,bs=3",
    "MUL_MAT(type_a=[q4_K,q4_K,q6_K],m=[96,",
    "MUL_MAT(type_a=[q4_K,q4_K,q8_0],m=2112,",
    "MUL_MAT(type_a=q6_K,m=1003,k=512,fused=head",
    "MUL_MAT_ID(type_a=q8_0,n_mats=16,",
    "MUL_MAT_ID(type_a=[q4_K,q5_0],",
    "MUL_MAT_ID(type_a=q8_0,n_mats=2,n_used=1,gain=",
    "fused=shared_expert",
    "fused=adapters,m_rank=[(150,",
    // Attention.
    "FLASH_ATTN_EXT(hsk=64,hsv=64,nh=2,nr=7,",
    "FLASH_ATTN_EXT(hsk=72,hsv=72,",
    "FLASH_ATTN_EXT(hsk=160,hsv=160,",
    "FLASH_ATTN_EXT(hsk=256,hsv=256,nh=4,nr=2,latent=0,window=1024,",
    "FLASH_ATTN_EXT(hsk=576,hsv=512,nh=1,nr=2,",
    "FLASH_ATTN_EXT(hsk=128,hsv=128,nh=8,nr=4,type_a=q4_K,",
    "type_v=q8_0,hsk=128,hsv=128,nh=1,",
    "type_v=q4_0,hsk=64,",
    "bias=40,",
    "TOP_BLOCKS(hs=64,",
    "NGRAM_ROWS(type=f16,",
    // Recurrences, and row programs that no case above has.
    "SSM_CONV(channels=160,",
    "GATED_DELTA_NET(k_heads=16,",
    "ROPE(ne=[512,32],",
    "TAKE(",
    "SAMPLE(",
    "OUT_PROD(type_a=q4_K,type_b=f32,m=768,",
];

/// Likewise for the cases that check training.
pub const TRAINING_MARKS: &[&str] =
    &["hsk=128,", "adapted,gated,m=3072,k=256,rank=16,n=[21,", "OPT_STEP_ADAMW("];

fn is_marked(case: &impl ToString, marks: &[&str]) -> bool {
    let name = case.to_string();
    marks.iter().any(|mark| name.contains(mark))
}

pub fn is_sampled(case: &impl ToString) -> bool {
    is_marked(case, MARKS)
}

pub fn is_sampled_training(case: &impl ToString) -> bool {
    is_marked(case, TRAINING_MARKS)
}
