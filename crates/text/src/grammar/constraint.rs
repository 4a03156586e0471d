//! Enforcing a grammar token by token, through llguidance.

use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{TokEnv, TokRxInfo, TokTrie, TokenizerEnv};
use llguidance::{Matcher, ParserFactory};

use super::Grammar;
use crate::stack::on_large_stack;
use crate::{Error, ReplyParser, Result, StreamDecoder, Tokenizer};

/// llguidance cannot index a longer token, so a grammar allows none.
const MAX_TOKEN_BYTES: usize = 1000;

struct Vocabulary {
    tokenizer: Arc<Tokenizer>,
    trie: TokTrie,
}

impl TokenizerEnv for Vocabulary {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    /// Text that a grammar forces is cut as the model is used to, unless that would change its bytes.
    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        let ids = self.tokenizer.encode_bytes(bytes, false, false);
        let exact = ids.iter().flat_map(|&id| self.trie.token(id)).eq(bytes);
        if exact { ids } else { self.trie.greedy_tokenize(bytes) }
    }
}

/// A vocabulary indexed for grammars. Building it is slow, so build one for each model, on first use.
pub struct GrammarCompiler {
    tokenizer: Arc<Tokenizer>,
    factory: ParserFactory,
}

impl GrammarCompiler {
    pub fn new(tokenizer: Arc<Tokenizer>) -> Result<Self> {
        let ends = tokenizer.end_of_generation();
        let end = *ends
            .first()
            .ok_or_else(|| Error::Grammar("the model has no end token, which a grammar needs".into()))?;
        let word = |id| {
            let hidden = tokenizer.is_control(id) || ends.contains(&id);
            let piece = Some(tokenizer.piece(id)).filter(|piece| piece.len() <= MAX_TOKEN_BYTES);
            [if hidden { &[TokTrie::SPECIAL_TOKEN_MARKER][..] } else { &[] }, piece.unwrap_or_default()]
                .concat()
        };
        let words: Vec<Vec<u8>> = (0..tokenizer.len() as u32).map(word).collect();
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, end), &words).with_eos_tokens(ends);
        let vocabulary: TokEnv = Arc::new(Vocabulary { tokenizer: tokenizer.clone(), trie });
        let mut factory = ParserFactory::new_simple(&vocabulary).map_err(explain)?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self { tokenizer, factory })
    }

    pub fn compile(&self, grammar: &Grammar) -> Result<Constraint> {
        let compile = || {
            let mut matcher =
                Matcher::new(self.factory.create_parser(TopLevelGrammar::from_lark(grammar.source.clone())));
            // The first mask finds the grammars that compile but match nothing.
            matcher.compute_mask_or_eos().map(|_| matcher).map_err(explain)
        };
        let matcher = on_large_stack(compile).map_err(explain)??;
        let watch =
            |parser| Watch { parser, decoder: StreamDecoder::new(), text: String::new(), tried: None };
        Ok(Constraint {
            tokenizer: self.tokenizer.clone(),
            matcher,
            watch: grammar.trigger.clone().map(watch),
        })
    }
}

/// The cause, without the excerpt of generated Lark that llguidance appends.
fn explain(error: impl ToString) -> Error {
    let text = error.to_string();
    let line = text.lines().next().unwrap_or_default();
    let cause =
        line.strip_prefix("at ").and_then(|rest| rest.split_once(": ")).map_or(line, |(_, cause)| cause);
    let cause = if cause == "NoExtensionBias" { "no text can complete it" } else { cause };
    Error::Grammar(cause.chars().take(300).collect())
}

/// Follows a free reply until it starts a tool call.
#[derive(Clone)]
struct Watch {
    parser: ReplyParser,
    decoder: StreamDecoder,
    text: String,
    /// The start of the last call that the grammar was offered.
    tried: Option<usize>,
}

/// One reply's progress through a grammar.
pub struct Constraint {
    tokenizer: Arc<Tokenizer>,
    matcher: Matcher,
    watch: Option<Watch>,
}

impl Clone for Constraint {
    fn clone(&self) -> Self {
        Self {
            tokenizer: self.tokenizer.clone(),
            matcher: self.matcher.deep_clone(),
            watch: self.watch.clone(),
        }
    }
}

impl Constraint {
    /// Clears the bits of the tokens that cannot come next; token `t` is bit `t % 32` of word `t / 32`.
    /// Once the grammar is complete, only the end tokens remain.
    pub fn mask(&mut self, allowed: &mut [u32]) -> Result<()> {
        if self.watch.is_none() {
            let mask = self.matcher.compute_mask_or_eos().map_err(explain)?;
            let words = mask.as_slice().iter().chain(std::iter::repeat(&0));
            allowed.iter_mut().zip(words).for_each(|(allowed, word)| *allowed &= word);
        }
        Ok(())
    }

    /// Moves past the token that was chosen.
    pub fn accept(&mut self, token: u32) -> Result<()> {
        if self.tokenizer.is_control(token) || self.tokenizer.is_end_of_generation(token) {
            return Ok(());
        }
        let Some(watch) = &mut self.watch else { return self.matcher.consume_token(token).map_err(explain) };
        let text = watch.decoder.push(self.tokenizer.piece(token));
        watch.parser.push(&text);
        watch.text += &text;
        if let Some(start) =
            watch.parser.call_start().filter(|&start| watch.tried.replace(start) != Some(start))
        {
            let mut bytes = Vec::new();
            self.tokenizer.spell(&watch.text.as_bytes()[start..], &mut bytes);
            let mut matcher = self.matcher.deep_clone();
            if matcher.consume_tokens(&bytes).is_ok() {
                (self.matcher, self.watch) = (matcher, None);
            }
        }
        Ok(())
    }
}
