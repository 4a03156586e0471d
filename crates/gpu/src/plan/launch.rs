//! A kernel launch as a value. The same value becomes a graph node, a direct launch or a listing.

use std::fmt::Display;

use dacapo_graph::Rows;

use crate::codegen::kernel::Kernel;

/// An allocation that pointers are relative to until a plan is bound.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Weights,
    /// One of the matrices that are on the device only while a launch needs them.
    Streamed(usize),
    /// Rows of the file on their way to the resident layout.
    Staging,
    Caches,
    Step,
    Logits,
    /// What the sampler leaves.
    Draws,
    /// Zeros, which kernels count and signal with and leave as they found them.
    Flags,
    /// Where each block of a product finds its baton.
    PrefetchTokens,
    /// What training keeps, and its own data of a step.
    Parameters,
    /// Lives in the arena from the first launch that names it to the last.
    Buffer(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pointer {
    pub place: Place,
    pub offset: usize,
}

impl Place {
    pub fn streamed(self) -> Option<usize> {
        if let Self::Streamed(matrix) = self { Some(matrix) } else { None }
    }

    pub fn at(self, offset: usize) -> Pointer {
        Pointer { place: self, offset }
    }
}

impl Pointer {
    pub fn plus(self, bytes: usize) -> Self {
        self.place.at(self.offset + bytes)
    }
}

/// Every member of a kernel's `Args` is made of these, eight bytes each.
#[derive(Clone, Copy, Debug)]
pub enum Word {
    Pointer(Pointer),
    Bits(u64),
    /// Where the launch notes its start in a timed plan. Null otherwise.
    Timestamp,
}

impl From<Option<Pointer>> for Word {
    fn from(pointer: Option<Pointer>) -> Self {
        pointer.map_or(Self::Bits(0), Self::Pointer)
    }
}

/// A value with a twin type in the kernels.
pub trait Argument {
    const TYPE: &str;
    fn words(self) -> Vec<Word>;
}

impl Argument for usize {
    const TYPE: &str = "alignas(8) int";

    fn words(self) -> Vec<Word> {
        vec![Word::Bits(i32::try_from(self).expect("lowering keeps counts within an int") as u64)]
    }
}

impl Argument for f32 {
    const TYPE: &str = "alignas(8) float";

    fn words(self) -> Vec<Word> {
        vec![Word::Bits(self.to_bits().into())]
    }
}

/// Rows of f32 values, `stride` values apart.
#[derive(Clone, Copy, Debug)]
pub struct F32Rows {
    pub first: Pointer,
    pub stride: usize,
}

impl F32Rows {
    pub fn skip(self, values: usize) -> Self {
        Self { first: self.first.plus(4 * values), ..self }
    }

    /// Whether every row can be read 16 bytes at a time.
    pub fn is_aligned(self) -> bool {
        self.first.offset.is_multiple_of(16) && self.stride.is_multiple_of(4)
    }
}

impl Argument for Option<F32Rows> {
    const TYPE: &str = "F32Rows";

    fn words(self) -> Vec<Word> {
        [vec![self.map(|values| values.first).into()], self.map_or(0, |values| values.stride).words()]
            .concat()
    }
}

/// Rows of f16 values in the tensor cores' layout, interleaved in tiles of `tile` rows.
#[derive(Clone, Copy, Debug)]
pub struct Operand {
    pub values: Pointer,
    pub scales: Option<Pointer>,
    pub tile: usize,
}

impl Argument for Option<Operand> {
    const TYPE: &str = "Operand";

    fn words(self) -> Vec<Word> {
        let shift = Word::Bits(self.map_or(0, |operand| operand.tile.ilog2().into()));
        vec![self.map(|operand| operand.values).into(), self.and_then(|operand| operand.scales).into(), shift]
    }
}

/// Where a kernel leaves its result.
#[derive(Clone, Copy, Debug)]
pub enum Destination {
    Operand(Operand),
    /// Whole rows, end to end.
    F32Rows(Pointer),
}

impl Argument for Destination {
    const TYPE: &str = "Output";

    fn words(self) -> Vec<Word> {
        let (operand, values) = match self {
            Self::Operand(operand) => (Some(operand), None),
            Self::F32Rows(values) => (None, Some(values)),
        };
        [operand.words(), vec![values.into()]].concat()
    }
}

/// The page numbers of one pool, among those of `pools`.
#[derive(Clone, Copy, Debug)]
pub struct PageTable {
    pub pages: Pointer,
    pub pools: usize,
}

impl Argument for PageTable {
    const TYPE: &str = "PageTable";

    fn words(self) -> Vec<Word> {
        [vec![Word::Pointer(self.pages)], self.pools.words()].concat()
    }
}

/// Members of `Args` with their values.
#[derive(Clone, Debug, Default)]
pub struct Arguments {
    pub fields: String,
    pub words: Vec<Word>,
}

impl Arguments {
    pub fn declare(&mut self, declaration: impl Display, words: impl IntoIterator<Item = Word>) {
        self.fields += &format!("  {declaration};\n");
        self.words.extend(words);
    }
}

/// Rows that go to the host, for one part of a split model, and where its answer belongs.
#[derive(Clone, Copy, Debug)]
pub struct Handover {
    pub part: usize,
    pub rows: Rows,
    pub input: Option<F32Rows>,
    /// Of the input.
    pub width: usize,
    pub output: Pointer,
}

#[derive(Clone, Debug)]
pub struct Launch {
    pub kernel: Kernel,
    pub grid: [usize; 3],
    pub words: Vec<Word>,
    /// The graph's operations that it covers.
    pub ops: Vec<&'static str>,
    /// Its sizes, for people.
    pub sizes: String,
    /// The least that it reads and writes when its bucket is full, the caches aside.
    pub bytes: usize,
    /// What runs instead of the kernel.
    pub handover: Option<Handover>,
}

impl Launch {
    pub fn new(name: &'static str, threads: usize) -> Self {
        let kernel = Kernel { name, threads, ..Kernel::default() };
        Self {
            kernel,
            grid: [1; 3],
            words: Vec::new(),
            ops: Vec::new(),
            sizes: String::new(),
            bytes: 0,
            handover: None,
        }
        .field("u64* timestamp", [Word::Timestamp])
    }

    pub fn constant(mut self, name: &str, value: impl Display) -> Self {
        self.kernel.constants += &format!("constexpr auto {name} = {value};\n");
        self
    }

    pub fn alias(mut self, name: &str, type_name: impl Display) -> Self {
        self.kernel.constants += &format!("using {name} = {type_name};\n");
        self
    }

    pub fn grid(self, grid: [usize; 3]) -> Self {
        Self { grid, ..self }
    }

    pub fn producer_warps(mut self, warps: usize) -> Self {
        self.kernel.producer_threads = 32 * warps;
        self
    }

    /// Kernels reuse a prologue's scratch, so the largest request counts.
    pub fn shared(mut self, bytes: usize) -> Self {
        self.kernel.shared_bytes = self.kernel.shared_bytes.max(bytes);
        self
    }

    pub fn argument<A: Argument>(self, name: &str, value: A) -> Self {
        self.field(format_args!("{} {name}", A::TYPE), value.words())
    }

    /// `declaration` is such as `const float* taps`.
    pub fn pointer(self, declaration: &str, pointer: impl Into<Option<Pointer>>) -> Self {
        self.field(declaration, [pointer.into().into()])
    }

    pub fn field(self, declaration: impl Display, words: impl IntoIterator<Item = Word>) -> Self {
        let mut arguments = Arguments::default();
        arguments.declare(declaration, words);
        self.arguments(arguments)
    }

    pub fn arguments(mut self, arguments: Arguments) -> Self {
        self.kernel.fields += &arguments.fields;
        self.words.extend(arguments.words);
        self
    }

    pub fn covers(mut self, ops: impl IntoIterator<Item = &'static str>, bytes: usize) -> Self {
        for op in ops {
            if !self.ops.contains(&op) {
                self.ops.push(op);
            }
        }
        self.bytes += bytes;
        self
    }

    pub fn sizes(self, sizes: String) -> Self {
        Self { sizes, ..self }
    }

    pub fn detail(&self) -> String {
        format!("{} {}", self.handover.map_or(self.kernel.name, |_| "host"), self.sizes).trim_end().into()
    }

    pub fn places(&self) -> impl Iterator<Item = Place> {
        self.words.iter().filter_map(|word| match word {
            Word::Pointer(pointer) => Some(pointer.place),
            _ => None,
        })
    }

    pub fn buffers(&self) -> impl Iterator<Item = usize> {
        self.places().filter_map(|place| if let Place::Buffer(buffer) = place { Some(buffer) } else { None })
    }
}
