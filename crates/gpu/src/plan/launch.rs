//! A kernel launch as a value. The same value becomes a node of a command graph, a direct launch or a listing.

use dacapo_graph::{Exchange, Rows, Task};

use super::argument::{Argument, Arguments, Element, F32Rows, Name, Parameter, Type, Word};
use super::region::{Pointer, Region};
use super::row_ir::RowProgram;
use crate::select::config::KernelConfig;
use crate::select::{Block, Selected};

/// All that is compiled in. Layers of the same shape have equal kernels, and so share one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    pub config: KernelConfig,
    pub block: Block,
    pub parameters: Vec<Parameter>,
    /// The kernel's prologue, or all that [`KernelConfig::Rowwise`] does.
    pub row_program: Option<RowProgram>,
    /// The kernels that [`KernelConfig::Persistent`] runs in turn, or [`KernelConfig::GemvPair`] side by side.
    pub phases: Vec<Kernel>,
}

impl Kernel {
    pub fn name(&self) -> &'static str {
        self.config.name()
    }

    /// Its phases, if it has any, and then itself.
    #[cfg(test)]
    pub fn with_phases(&self) -> impl Iterator<Item = &Self> {
        self.phases.iter().chain([self])
    }
}

/// Rows that go to the host, for one subgraph of a split model, and where its results belong.
#[derive(Clone, Copy, Debug)]
pub struct HostOffload {
    pub subgraph: usize,
    pub rows: Rows,
    pub input: Option<F32Rows>,
    /// Of the input.
    pub width: usize,
    pub output: Pointer,
}

/// Contiguous rows of `width` values that go to other ranks, or come from them.
#[derive(Clone, Copy, Debug)]
pub struct RankExchange {
    pub exchange: Exchange,
    pub rows: Rows,
    pub width: usize,
    pub from: Option<Pointer>,
    pub to: Option<Pointer>,
}

#[derive(Clone, Debug)]
pub struct Launch {
    pub kernel: Kernel,
    pub grid: [usize; 3],
    /// See [`Selected::overlaps`].
    pub overlaps: bool,
    /// The shared memory that a block holds, if that is more than its kernel uses.
    pub reserved_bytes: usize,
    /// The values of the kernel's parameters.
    pub words: Vec<Word>,
    /// The graph's operations that it covers.
    pub ops: Vec<&'static str>,
    /// Its sizes, for people.
    pub sizes: String,
    /// The least that it reads and writes when its bucket is full, apart from the KV cache.
    pub bytes: usize,
    pub workspace_bytes: usize,
    /// What runs instead of the kernel.
    pub offload: Option<HostOffload>,
    pub exchange: Option<RankExchange>,
}

/// A row program with all that it adds to a launch.
pub struct BoundRowProgram {
    pub program: RowProgram,
    pub arguments: Arguments,
    pub scratch_bytes: usize,
    pub ops: Vec<&'static str>,
    pub bytes: usize,
}

impl Launch {
    pub fn new(Selected { config, block, grid, overlaps, workspace_bytes, .. }: Selected) -> Self {
        let timestamp =
            Parameter { name: Name::Fixed("timestamp"), kind: Type::Mut(Element::U64), len: None };
        Self {
            kernel: Kernel {
                config,
                block,
                parameters: vec![timestamp],
                row_program: None,
                phases: Vec::new(),
            },
            grid,
            overlaps,
            reserved_bytes: 0,
            words: vec![Word::Timestamp],
            ops: Vec::new(),
            sizes: String::new(),
            bytes: 0,
            workspace_bytes,
            offload: None,
            exchange: None,
        }
    }

    /// A launch that only records its start time.
    pub fn timestamp() -> Self {
        Self::new(Selected::new(KernelConfig::Timestamp, 64))
    }

    /// One launch for several, whose kernels and arguments become its phases.
    pub fn of_phases(config: KernelConfig, group: Vec<Self>) -> Self {
        let most = |size: fn(&Self) -> usize| group.iter().map(size).max().unwrap_or(0);
        let kernel = Kernel {
            config,
            block: Block {
                shared_bytes: most(|launch| launch.kernel.block.shared_bytes),
                ..group[0].kernel.block
            },
            parameters: vec![Parameter { name: Name::Fixed("phases"), kind: Type::Phases, len: None }],
            row_program: None,
            phases: group.iter().map(|launch| launch.kernel.clone()).collect(),
        };
        Self {
            kernel,
            grid: [most(|launch| launch.grid[0]), 1, 1],
            words: group.iter().flat_map(|launch| launch.words.iter().copied()).collect(),
            sizes: group.iter().map(Self::detail).collect::<Vec<_>>().join(", "),
            ..group[0].clone()
        }
    }

    pub fn argument<A: Argument>(self, name: &'static str, value: A) -> Self {
        self.declare(name, A::TYPE, None, value.words())
    }

    pub fn array<A: Argument>(self, name: &'static str, values: Vec<A>) -> Self {
        self.declare(name, A::TYPE, Some(values.len()), values.into_iter().flat_map(A::words).collect())
    }

    /// A pointer that the kernel only reads through. `None` is null.
    pub fn reads(self, name: &'static str, element: Element, pointer: impl Into<Option<Pointer>>) -> Self {
        self.declare(name, Type::Const(element), None, vec![pointer.into().into()])
    }

    /// A pointer that it may also write through.
    pub fn writes(self, name: &'static str, element: Element, pointer: impl Into<Option<Pointer>>) -> Self {
        self.declare(name, Type::Mut(element), None, vec![pointer.into().into()])
    }

    fn declare(mut self, name: &'static str, kind: Type, len: Option<usize>, words: Vec<Word>) -> Self {
        self.kernel.parameters.push(Parameter { name: Name::Fixed(name), kind, len });
        self.words.extend(words);
        self
    }

    /// A kernel's shared memory may overlap the program's scratch, so the larger of the two counts.
    pub fn row_program(mut self, bound: impl Into<Option<BoundRowProgram>>) -> Self {
        let Some(bound) = bound.into() else { return self };
        self.kernel.row_program = Some(bound.program);
        self.kernel.parameters.extend(bound.arguments.parameters);
        self.kernel.block.shared_bytes = self.kernel.block.shared_bytes.max(bound.scratch_bytes);
        self.words.extend(bound.arguments.words);
        self.covers(bound.ops).moves(bound.bytes)
    }

    pub fn covers(mut self, ops: impl IntoIterator<Item = &'static str>) -> Self {
        for op in ops {
            if !self.ops.contains(&op) {
                self.ops.push(op);
            }
        }
        self
    }

    /// Adds to [`Self::bytes`].
    pub fn moves(mut self, bytes: usize) -> Self {
        self.bytes += bytes;
        self
    }

    pub fn sizes(self, sizes: String) -> Self {
        Self { sizes, ..self }
    }

    pub fn shared_bytes(&self) -> usize {
        self.kernel.block.shared_bytes.max(self.reserved_bytes)
    }

    pub fn detail(&self) -> String {
        let elsewhere = self.offload.map(|_| "host").or(self.exchange.map(|_| "ranks"));
        format!("{} {}", elsewhere.unwrap_or(self.kernel.name()), self.sizes).trim_end().into()
    }

    pub fn task(&self) -> Task {
        Task { ops: self.ops.clone(), detail: self.detail(), bytes: self.bytes as u64, time: None }
    }

    pub fn regions(&self) -> impl Iterator<Item = Region> {
        self.words.iter().filter_map(|word| match word {
            Word::Pointer(pointer) => Some(pointer.region),
            Word::Bits(_) | Word::Timestamp => None,
        })
    }
}
