//! One module for each command, with its flags as `Args` and its work as `run`.

pub mod bench;
pub mod chat;
pub mod completions;
pub mod convert;
pub mod devices;
pub mod finetune;
pub mod imatrix;
pub mod inspect;
pub mod kernels;
pub mod logits;
pub mod ops;
pub mod perplexity;
pub mod quantize;
pub mod run;
pub mod serve;
pub mod tokenize;
pub mod tune;
