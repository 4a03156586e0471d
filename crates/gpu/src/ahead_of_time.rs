//! Compiles a model's kernels into the cache, with no GPU.

use std::collections::HashSet;
use std::sync::Arc;

use dacapo_graph::{Graph, Limits, Readout, Result, Step, capacities};
use rayon::prelude::*;

use crate::driver::compiler_for;
use crate::driver::jit::Usage;
use crate::plan::bucket::Bucket;
use crate::plan::fusion::Fused;
use crate::plan::launch::Launch;
use crate::plan::layout::StepLayout;
use crate::plan::lower::lower;
use crate::plan::persistent;
use crate::plan::repack;
use crate::plan::sampling::{Sampler, forward_tokens};
use crate::select::Target;

/// What a session takes where no device has a preference.
const DEFAULT_MICRO_BATCH: usize = 512;

#[derive(Clone, Debug)]
pub struct KernelReport {
    pub detail: String,
    pub threads: usize,
    pub shared_bytes: usize,
    pub usage: Usage,
}

/// Covers loading, and the [usual](Bucket::usual) steps of up to `micro_batch` tokens and `sequences` sequences.
pub fn compile_ahead(
    graph: Arc<Graph>,
    target: &Target,
    micro_batch: Option<usize>,
    sequences: usize,
) -> Result<Vec<KernelReport>> {
    compile(&usual_launches(graph, target, micro_batch, sequences)?, target)
}

/// The same for a graph of a vision tower, whose steps have at least `min_rows` rows, and all of them as outputs.
pub fn compile_tower_ahead(
    graph: Arc<Graph>,
    target: &Target,
    limits: &Limits,
    min_rows: usize,
) -> Result<Vec<KernelReport>> {
    let rows = capacities(limits.tokens).filter(|&rows| rows >= min_rows);
    let buckets = Vec::from_iter(rows.map(|tokens| Bucket { tokens, outputs: tokens, decode: tokens == 1 }));
    compile(&launches_of(graph, target, limits, &buckets)?, target)
}

fn usual_launches(
    graph: Arc<Graph>,
    target: &Target,
    micro_batch: Option<usize>,
    sequences: usize,
) -> Result<Vec<Launch>> {
    let limits = limits_for(&graph, micro_batch_for(&graph, target, micro_batch), sequences);
    launches_of(graph, target, &limits, &Bucket::usual(&limits))
}

pub(crate) fn micro_batch_for(graph: &Graph, target: &Target, asked: Option<usize>) -> usize {
    asked.or(target.preferred_micro_batch(graph.profile())).unwrap_or(DEFAULT_MICRO_BATCH)
}

/// No kernel depends on the sizes of the caches.
pub(crate) fn limits_for(graph: &Graph, tokens: usize, sequences: usize) -> Limits {
    let pages = vec![1; graph.pools.len()];
    Limits {
        tokens,
        sequences,
        outputs: sequences.min(tokens),
        context: tokens,
        pages,
        state_slots: sequences,
        rewind_tokens: 0,
        deterministic: false,
    }
}

fn launches_of(
    graph: Arc<Graph>,
    target: &Target,
    limits: &Limits,
    buckets: &[Bucket],
) -> Result<Vec<Launch>> {
    let fused = Fused::new(graph);
    let pieces = fused.weights.matrices.iter().flat_map(|matrix| repack::pieces(&fused.graph, matrix));
    let mut launches: Vec<Launch> = pieces.map(|piece| piece.launch).collect();
    if let Some(sampler) = Sampler::new(&fused.graph, limits) {
        launches.extend(sampler.plan(&[Readout::everything()])?.0.into_iter().flat_map(|pass| pass.launches));
        let layout = StepLayout::new(buckets[0], limits);
        launches.push(forward_tokens(Step { spans: &[] }, &[], layout, &mut Vec::new()));
    }
    for &bucket in buckets {
        launches.extend(persistent::merge(&lower(&fused, target, limits, bucket)?.launches, target));
    }
    Ok(launches)
}

fn compile(launches: &[Launch], target: &Target) -> Result<Vec<KernelReport>> {
    let compiler = compiler_for(target)?;
    let mut seen = HashSet::new();
    let distinct: Vec<_> = launches.iter().filter(|launch| seen.insert(&launch.kernel)).collect();
    let report = |launch: &&Launch| {
        Ok(KernelReport {
            detail: launch.detail(),
            threads: launch.kernel.block.all_threads(),
            shared_bytes: launch.kernel.block.shared_bytes,
            usage: compiler.usage(&launch.kernel)?,
        })
    };
    distinct.par_iter().with_max_len(1).map(report).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use dacapo_conformance::{Piece, ops};
    use dacapo_gguf::BlockType;
    use dacapo_graph::capacity;
    use dacapo_models::fixtures::{Fixture, Recomputed, training_graph};

    use super::*;
    use crate::codegen::cuda::FILES;
    use crate::codegen::glsl;
    use crate::driver::vulkan;
    use crate::plan::argument::F32Rows;
    use crate::plan::out_prod::{Contraction, OutProdInput};
    use crate::plan::region::Region;
    use crate::plan::training::TrainingPlan;
    use crate::select::config::Epilogue;
    use crate::select::{MatrixUnit, Shaders, Size};

    /// The first launch of each kernel file with each set of block types, for a token and for a prompt,
    /// and each tile of `out_prod`. Of `stored`, each has a GEMM of its own.
    fn sample_launches(target: &Target, stored: &[BlockType]) -> Vec<Launch> {
        let gemm_of = |stored: BlockType| {
            let is_wanted = |case: &ops::Case| case.params.starts_with(&format!("type_a={stored},m=333,"));
            ops::tests().into_iter().find(is_wanted).expect("every block type has a GEMM").graph().unwrap()
        };
        let odd_heads = ops::tests().into_iter().find(|case| case.params.starts_with("hsk=160,hsv=160"));
        let models = ["qwen35moe", "deepseek2", "gemma3n"]
            .map(|name| dacapo_models::build(&Fixture::load(name).file).unwrap().graph);
        let wide_heads =
            ops::tests().into_iter().find(|case| case.params.starts_with("hsk=128,hsv=128,nh=8"));
        let quantized =
            ops::tests().into_iter().find(|case| case.params.starts_with("type_k=q8_0,type_v=q4_0,hsk=128"));
        let attention = [odd_heads, wide_heads, quantized].map(|case| case.unwrap().graph().unwrap());
        let unusual = ["fused=sparse", "ngram=3,", "fused=adapters"].map(|mark| {
            ops::tests().into_iter().find(|case| case.params.contains(mark)).unwrap().graph().unwrap()
        });
        let mut launches = vec![Launch::timestamp()];
        for graph in stored.iter().copied().map(gemm_of).chain(attention).chain(models).chain(unusual) {
            let limits = Limits { outputs: 512, ..limits_for(&graph, 512, 1) };
            let buckets =
                [(1, true), (512, false)].map(|(tokens, decode)| Bucket { tokens, outputs: tokens, decode });
            launches.extend(launches_of(Arc::new(graph), target, &limits, &buckets).unwrap());
        }
        let recurrent = Arc::new(dacapo_models::build(&Fixture::load("qwen35").file).unwrap().graph);
        let limits = Limits { outputs: 4, rewind_tokens: 4, ..limits_for(&recurrent, 4, 1) };
        let bucket = Bucket::largest_rewindable(&limits).unwrap();
        launches.extend(lower(&Fused::new(recurrent), target, &limits, bucket).unwrap().rewind);
        let plan_of = |name| {
            let step = training_graph(&Fixture::load(name), Recomputed::Once);
            TrainingPlan::new(step, target, 512).unwrap().plan.launches
        };
        let trains = target.shaders().is_none();
        if trains {
            launches.extend(plan_of("gemma2"));
            launches
                .extend(plan_of("qwen35moe").into_iter().filter(|launch| launch.kernel.name() != "rowwise"));
        }
        let mut seen = HashSet::new();
        launches.retain(|launch| {
            let types: Vec<_> =
                BlockType::ALL.into_iter().filter(|stored| launch.sizes.contains(stored.name())).collect();
            let ops = if launch.kernel.name() == "rowwise" {
                &launch.ops[..]
            } else {
                &launch.ops[launch.ops.len().saturating_sub(1)..]
            };
            seen.insert((launch.kernel.name(), format!("{types:?}{ops:?}")))
        });
        if !trains {
            return launches;
        }
        launches.extend([[256, 16, 16], [256, 16, 2048], [16_384, 16, 2048], [256, 256, 512]].map(
            |[m, n, k]| {
                let input = |width| {
                    let source = F32Rows { first: Region::Staging.at(0), stride: width }.into();
                    OutProdInput { source, width, repeats: [1; 2] }
                };
                let (a, b, out) = (input(m), input(n), Region::Logits.at(0));
                Contraction { a, b, k, live_k: None, batch: [1; 2], out, accumulate: false }
                    .launch(target)
                    .unwrap()
            },
        ));
        launches
    }

    /// Every kernel file must be among the samples, except those of other matrix units.
    fn check_samples(target: &Target, stored: &[BlockType]) -> Vec<KernelReport> {
        let launches = sample_launches(target, stored);
        let covered: BTreeSet<_> = launches
            .iter()
            .flat_map(|launch| launch.kernel.with_phases())
            .map(|kernel| kernel.name())
            .collect();
        let missing: BTreeSet<_> =
            FILES.kernels().map(|(name, _)| name).filter(|name| !covered.contains(name)).collect();
        let mut foreign = match target.capabilities.matrix_unit {
            MatrixUnit::Mma => vec!["attention_prefill_wgmma", "attention_prefill_wmma"],
            MatrixUnit::Wgmma => vec!["attention_prefill_wmma", "gemm_multistage"],
            MatrixUnit::Wmma => vec!["attention_prefill_mma", "attention_prefill_wgmma", "gemm_multistage"],
        };
        foreign.extend((!target.merges_launches()).then_some("persistent"));
        foreign.extend((!target.capabilities.pdl).then_some("gemv_pair"));
        if target.capabilities.matrix_unit == MatrixUnit::Wmma {
            foreign.extend(["attention_decode_mla", "attention_merge"]);
        }
        assert_eq!(missing, BTreeSet::from_iter(foreign), "{}", target.architecture);
        compile(&launches, target).unwrap()
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn every_kernel_compiles_for_every_target() {
        // These have each capability and lack each. `tools.check.spills` compiles for all architectures.
        // A block type's code is the same for all, so they divide the types among them.
        let targets = ["sm_80", "sm_89", "sm_90a", "sm_120"].map(|name| Target::named(name).unwrap());
        for (index, target) in targets.iter().enumerate() {
            let stored = Vec::from_iter(BlockType::ALL.into_iter().skip(index).step_by(targets.len()));
            for report in check_samples(target, &stored) {
                assert!(report.usage.registers > 0 && !report.usage.serialized, "{target:?}: {report:?}");
            }
        }
    }

    /// Each device is like one of a maker's: lavapipe, Intel, NVIDIA, AMD and Apple.
    #[test]
    #[ignore = "needs spirv-val"]
    fn vulkan_shaders_are_valid_for_every_size_of_subgroup() {
        let devices = [
            (8, Some([8, 8, 8]), 32, 256),
            (16, Some([8, 16, 16]), 48, 256),
            (32, Some([16, 16, 16]), 48, 256),
            (64, Some([16, 16, 16]), 64, 128),
            (32, None, 32, 256),
        ];
        let mut sources = BTreeSet::new();
        for (index, (subgroup, matrix, shared_kib, push_constant_bytes)) in devices.into_iter().enumerate() {
            let (rounds_to_even, unrolls) = (index % 2 == 0, index > 0);
            let (packed_halves, integer_dots) = (matrix.is_none() && rounds_to_even, matrix.is_some());
            let shaders = Shaders {
                subgroup,
                matrix,
                packed_halves,
                integer_dots,
                rounds_to_even,
                unrolls,
                push_constant_bytes,
            };
            let size = Size { multiprocessors: 40, shared_bytes: shared_kib << 10, ..Size::default() };
            let stored = Vec::from_iter(BlockType::ALL.into_iter().skip(index).step_by(devices.len()));
            let target = Target::vulkan(shaders, size);
            let mut launches = sample_launches(&target, &stored);
            // A few tokens have a GEMM of another shape.
            let graph = Arc::new(dacapo_models::build(&Fixture::load("llama").file).unwrap().graph);
            let (limits, few) = (limits_for(&graph, 16, 1), Bucket { tokens: 16, outputs: 1, decode: false });
            launches.extend(launches_of(graph, &target, &limits, &[few]).unwrap());
            let covered = BTreeSet::from_iter(launches.iter().map(|launch| launch.kernel.name()));
            assert_eq!(covered, BTreeSet::from_iter(glsl::FILES.kernels().map(|(name, _)| name)));
            for Launch { kernel, .. } in &launches {
                let own = glsl::shaders(kernel, shaders).into_iter();
                sources.extend(own.map(|shader| (kernel.name(), shader.source)));
            }
        }
        sources.par_iter().for_each(|(name, source)| {
            let file = tempfile::NamedTempFile::new().unwrap();
            let code = vulkan::compile(name, source).unwrap_or_else(|error| panic!("{error}"));
            std::fs::write(&file, bytemuck::cast_slice(&code)).unwrap();
            let mut validator = std::process::Command::new("spirv-val");
            let output = validator.args(["--target-env", "vulkan1.3"]).arg(file.path()).output().unwrap();
            assert!(output.status.success(), "{name}: {}", String::from_utf8_lossy(&output.stderr));
        });
    }

    #[test]
    fn every_fixture_has_plans_for_every_target() {
        for name in dacapo_models::fixtures::NAMES {
            let graph = Arc::new(dacapo_models::build(&Fixture::load(name).file).unwrap().graph);
            for target in Target::architectures().into_iter().map(|name| Target::named(name).unwrap()) {
                usual_launches(graph.clone(), &target, None, 1)
                    .unwrap_or_else(|error| panic!("{name}: {error}"));
            }
        }
    }

    #[test]
    fn every_fixture_has_a_training_plan() {
        for name in dacapo_models::fixtures::NAMES {
            for (target, recomputed) in [("sm_90a", Recomputed::Nothing), ("sm_86", Recomputed::Most)] {
                let step = training_graph(&Fixture::load(name), recomputed);
                assert!(step.logit_nodes().is_some(), "{name} would hold all its logits");
                TrainingPlan::new(step, &Target::named(target).unwrap(), 600)
                    .unwrap_or_else(|error| panic!("{name}: {error}"));
            }
        }
    }

    #[test]
    fn activations_are_epilogues() {
        for (mark, epilogue) in [
            ("clamped_mlp", Epilogue::ClampedGated),
            ("capped_mlp", Epilogue::CappedGated),
            ("squared_relu_mlp", Epilogue::SquaredRelu),
            ("biased_gelu_mlps", Epilogue::Gelu),
            ("biased_gelu_erf_mlps", Epilogue::GeluErf),
        ] {
            let case = ops::tests().into_iter().find(|case| case.params.contains(mark)).unwrap();
            let fused = Fused::new(Arc::new(case.graph().unwrap()));
            let segments = fused.gemms.iter().flat_map(|gemm| &gemm.segments);
            assert_eq!(segments.filter(|segment| segment.epilogue == epilogue).count(), 2, "{case}");
        }
        let fused = Fused::new(Arc::new(dacapo_models::build(&Fixture::load("gpt-oss").file).unwrap().graph));
        let routed = fused.gemms.iter().filter(|gemm| gemm.experts.is_some());
        let epilogues: Vec<_> =
            routed.flat_map(|gemm| &gemm.segments).map(|segment| segment.epilogue).collect();
        assert_eq!(epilogues, [Epilogue::ClampedGated, Epilogue::Plain].repeat(2));
    }

    #[test]
    fn every_case_of_ops_test_fits_an_amd_gpu() {
        let target = Target::named("gfx1151").unwrap();
        for case in ops::tests() {
            let graph = Arc::new(case.graph().unwrap());
            let limits = limits_for(&graph, 512, 8);
            launches_of(graph, &target, &limits, &Bucket::largest(&limits))
                .unwrap_or_else(|error| panic!("{case}: {error}"));
        }
    }

    /// `dacapo report` promises every kernel and block type with its few cases.
    #[test]
    fn the_sample_of_cases_reaches_all_that_the_others_do() {
        let targets =
            Vec::from_iter(Target::architectures().into_iter().map(|name| Target::named(name).unwrap()));
        let (mut sampled, mut others) = (BTreeSet::new(), BTreeMap::new());
        for case in ops::tests() {
            let (graph, script) = (Arc::new(case.graph().unwrap()), case.script());
            let limits = script.limits(&graph);
            let buckets = script.steps.iter().map(|pieces| {
                let [tokens, outputs] = [|piece: &Piece| piece.tokens, |piece: &Piece| piece.outputs]
                    .map(|count| pieces.iter().map(count).sum());
                Bucket {
                    tokens: capacity(tokens).min(limits.tokens),
                    outputs: capacity(outputs).min(limits.outputs),
                    decode: pieces.len() == tokens,
                }
            });
            let buckets = Vec::from_iter(buckets.collect::<HashSet<_>>());
            for target in &targets {
                let launches = launches_of(graph.clone(), target, &limits, &buckets).unwrap();
                for kernel in launches.iter().flat_map(|launch| launch.kernel.with_phases()) {
                    let formats = kernel.config.formats().into_iter().map(BlockType::name);
                    for key in formats.chain([""]).map(|format| (&target.architecture, kernel.name(), format))
                    {
                        if ops::is_sampled(&case) {
                            sampled.insert(key);
                        } else {
                            others.entry(key).or_insert_with(|| case.to_string());
                        }
                    }
                }
            }
        }
        others.retain(|key, _| !sampled.contains(key));
        assert!(others.is_empty(), "add these to conformance/src/ops/selection.rs: {others:#?}");
    }

    /// A test for each target, since hipRTC compiles one kernel at a time in a process.
    mod amd {
        use super::*;

        fn check(name: &str, reports: &[KernelReport]) {
            println!("{name}: {} kernels", reports.len());
            let is_sound = |KernelReport { detail, usage, shared_bytes, .. }: &KernelReport| {
                let multiplies = match detail.split(' ').next().unwrap() {
                    "gemv" => usage.dots > 0,
                    "gemm" | "out_prod" | "delta_prepare" | "delta_scan" => usage.wmma > 0,
                    kernel => usage.wmma > 0 || !kernel.starts_with("attention_"),
                };
                multiplies && usage.registers > 0 && usage.spilled_bytes == 0 && *shared_bytes <= 64 << 10
            };
            let unsound: Vec<_> = reports.iter().filter(|report| !is_sound(report)).collect();
            assert!(unsound.is_empty(), "{name}: {unsound:#?}");
        }

        /// All that `dacapo kernels` compiles for every `stride`th fixture, from the `first` on.
        fn check_fixtures(name: &str, first: usize, stride: usize) {
            let target = Target::named(name).unwrap();
            let launches = dacapo_models::fixtures::SAMPLE[first..].iter().step_by(stride).map(|fixture| {
                let graph = dacapo_models::build(&Fixture::load(fixture).file).unwrap().graph;
                usual_launches(Arc::new(graph), &target, None, 1).unwrap()
            });
            check(name, &compile(&launches.flatten().collect::<Vec<_>>(), &target).unwrap());
        }

        macro_rules! for_targets {
            ($($name:ident $first:literal $stride:literal),*) => {$(
                #[test]
                #[ignore = "needs hipRTC, and minutes"]
                fn $name() {
                    check_fixtures(stringify!($name), $first, $stride);
                }
            )*};
        }
        // RDNA 3's targets get the same source, so they divide the fixtures among them.
        for_targets!(gfx1100 0 3, gfx1150 1 3, gfx1151 2 3, gfx1201 0 2);

        #[test]
        #[ignore = "needs hipRTC, and a minute"]
        fn every_kernel_and_block_type_on_gfx1151() {
            check("gfx1151", &check_samples(&Target::named("gfx1151").unwrap(), &BlockType::ALL));
        }
    }
}
