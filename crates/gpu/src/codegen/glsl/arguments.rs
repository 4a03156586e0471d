//! Declares `args`. Push constants are few, so a shader gets only the arguments that it names.

use crate::plan::argument::{Name, Parameter, Type};

/// Arrays with an element for each segment. A segment's shader gets its own in the array's place.
const BY_SEGMENT: [&str; 3] = ["segments", "inputs", "scales"];

#[derive(Clone, Copy)]
pub struct WordSource {
    pub index: usize,
    /// Otherwise it is a number that might look like one.
    pub may_be_address: bool,
}

/// The members that `source` uses, and their words.
pub fn used_in(source: &str, parameters: &[Parameter], segment: usize) -> (String, Vec<WordSource>) {
    let (mut members, mut words, mut next) = (String::new(), Vec::new(), 0);
    for &Parameter { name, kind, len } in parameters {
        let (name, (type_name, count)) = (member(name), layout(kind));
        let (mut own, mut len) = (next..next + count * len.unwrap_or(1), len);
        next = own.end;
        if BY_SEGMENT.contains(&&*name) && len.take().is_some() {
            own = own.start + segment * count..own.start + (segment + 1) * count;
        }
        if !mentions(source, &format!("args.{name}")) {
            continue;
        }
        members += &match (len, kind) {
            (Some(len), _) => format!("  {type_name} {name}[{len}];\n"),
            // Every argument takes eight bytes.
            (_, Type::I32 | Type::U32 | Type::F32) => format!("  {type_name} {name}, after_{name};\n"),
            _ => format!("  {type_name} {name};\n"),
        };
        words.extend(own.map(|index| WordSource { index, may_be_address: kind != Type::U64 }));
    }
    (members, words)
}

pub fn declare(members: &str, is_pushed: bool) -> String {
    match (members, is_pushed) {
        ("", _) => String::new(),
        (_, true) => format!("layout(push_constant, std430) uniform Args {{\n{members}}} args;\n"),
        (_, false) => format!(
            "POINTER(8) readonly buffer Args {{\n{members}}};\n\
             layout(push_constant) uniform Pushed {{\n  Args args;\n}};\n"
        ),
    }
}

/// GLSL reserves some of the names.
pub fn member(name: Name) -> String {
    match name {
        Name::Fixed(name @ ("input" | "output" | "out")) => format!("{name}_"),
        Name::Fixed(name) => name.into(),
        Name::Field(index) => format!("field{index}"),
    }
}

fn mentions(source: &str, name: &str) -> bool {
    let continues = |rest: &str| rest.starts_with(|next: char| next.is_alphanumeric() || next == '_');
    source.match_indices(name).any(|(at, _)| !continues(&source[at + name.len()..]))
}

/// Its name in `common/common.glsl`, if shaders have it, and its words.
fn layout(kind: Type) -> (&'static str, usize) {
    match kind {
        Type::I32 => ("int", 1),
        Type::U32 => ("uint", 1),
        Type::F32 => ("float", 1),
        Type::U64 | Type::Const(_) | Type::Mut(_) => ("u64", 1),
        Type::F32Rows => ("F32Rows", 2),
        Type::PageTable => ("PageTable", 2),
        Type::Operand => ("Operand", 3),
        Type::Output => ("Output", 4),
        Type::SegmentData => ("SegmentData", 15),
        Type::PrefetchToken => ("", 2),
        Type::LinearGrid => ("", 4),
        Type::Lora | Type::OutProdInput | Type::Phases => unreachable!("no shader takes a {kind:?}"),
    }
}
