//! A template's bytecode, with a check of the [budget](super::budget) wherever a value can grow.

use std::collections::BTreeMap;
use std::sync::Arc;

use minijinja::machinery::{
    CompiledTemplate, Instruction, Instructions, TemplateConfig, Token, Vm, WhitespaceConfig,
    make_string_output, tokenize,
};
use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, Error, Value};

use super::budget::{BUILT, CONCAT, FACTORS, PICKED, SPREAD, STORED, UNCHANGED, only_picks};

const WHITESPACE: WhitespaceConfig =
    WhitespaceConfig { keep_trailing_newline: false, lstrip_blocks: true, trim_blocks: true };
/// Tells the interpreter to look a filter up by its name.
const UNCACHED: u8 = u8::MAX;

struct Bytecode<'source> {
    main: Instructions<'source>,
    blocks: BTreeMap<&'source str, Instructions<'source>>,
}

self_cell::self_cell!(
    /// The bytecode borrows names from the source.
    pub(super) struct Program {
        owner: String,
        #[covariant]
        dependent: Bytecode,
    }
);

impl Program {
    pub(super) fn compile(source: &str) -> Result<Self, Error> {
        let config = TemplateConfig {
            syntax_config: SyntaxConfig,
            ws_config: WHITESPACE,
            default_auto_escape: Arc::new(|_| AutoEscape::None),
        };
        Self::try_new(without_constant_products(source), |source| {
            let CompiledTemplate { instructions, blocks, .. } =
                CompiledTemplate::new("template", source, &config)?;
            let blocks = blocks.iter().map(|(name, block)| (*name, checked(block))).collect();
            Ok(Bytecode { main: checked(&instructions), blocks })
        })
    }

    pub(super) fn run(&self, environment: &Environment, variables: Value) -> Result<String, Error> {
        let Bytecode { main, blocks } = self.borrow_dependent();
        let mut text = String::new();
        Vm::new(environment).eval(
            main,
            variables,
            blocks,
            &mut make_string_output(&mut text),
            AutoEscape::None,
        )?;
        Ok(text)
    }
}

/// The compiler evaluates constant expressions, where nothing limits `'a' * 99999999`. A filter that changes
/// nothing puts each product off until the template runs.
fn without_constant_products(source: &str) -> String {
    let (mut result, mut copied, mut follows_operand) = (String::new(), 0, false);
    for (token, span) in tokenize(source, false, SyntaxConfig, WHITESPACE).map_while(Result::ok) {
        if follows_operand && matches!(token, Token::Mul) {
            result += &source[copied..span.start_offset as usize];
            result += &format!("|{UNCHANGED}");
            copied = span.start_offset as usize;
        }
        follows_operand = !matches!(token, Token::ParenOpen | Token::Comma);
    }
    result + &source[copied..]
}

fn checked<'source>(original: &Instructions<'source>) -> Instructions<'source> {
    let mut result = Instructions::new(original.name(), original.source());
    let (mut new_index, mut len) = (Vec::new(), 0);
    for (index, instruction) in (0..).map_while(|index| Some((index, original.get(index)?))) {
        new_index.push(len);
        let line = original.get_line(index).and_then(|line| line.try_into().ok()).unwrap_or(0);
        for instruction in with_checks(instruction.clone()) {
            len = result.add_with_line(instruction, line) + 1;
        }
    }
    new_index.push(len);
    for index in 0..len {
        if let Some(
            Instruction::Iterate(target)
            | Instruction::Jump(target)
            | Instruction::JumpIfFalse(target)
            | Instruction::JumpIfFalseOrPop(target)
            | Instruction::JumpIfTrueOrPop(target)
            | Instruction::BuildMacro(_, target, _),
        ) = result.get_mut(index)
        {
            *target = new_index[*target as usize];
        }
    }
    result
}

fn with_checks(instruction: Instruction<'_>) -> Vec<Instruction<'_>> {
    use Instruction::*;
    let filter = |name, operands| ApplyFilter(name, Some(operands), UNCACHED);
    match instruction {
        // A macro's text is collected in memory, and only the formatter can count it.
        EmitRaw(text) => vec![LoadConst(text.into()), Emit],
        StringConcat => vec![filter(CONCAT, 2)],
        SetAttr(_) => vec![Swap, filter(STORED, 1), Swap, instruction],
        Mul => vec![BuildList(Some(2)), filter(FACTORS, 1), UnpackList(2), Mul, filter(BUILT, 1)],
        UnpackLists(count) => vec![BuildList(Some(count)), filter(SPREAD, 1), UnpackList(count), instruction],
        Slice => vec![Slice, filter(PICKED, 1)],
        ApplyFilter(name, ..) | CallMethod(name, _) if only_picks(name) => {
            vec![instruction, filter(PICKED, 1)]
        }
        Add | BuildList(_) | BuildMap(_) | EndCapture | ApplyFilter(..) | CallFunction(..)
        | CallMethod(..) | CallObject(_) => vec![instruction, filter(BUILT, 1)],
        _ => vec![instruction],
    }
}
