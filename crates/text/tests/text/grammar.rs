use std::sync::Arc;

use dacapo_text::{Constraint, Grammar, GrammarCompiler, Result, Shape, Tokenizer};
use serde_json::{Value, json};

use crate::vocabulary;

/// Stands in for a model, over a real vocabulary.
pub struct Writer {
    pub tokenizer: Arc<Tokenizer>,
    pub compiler: GrammarCompiler,
}

impl Writer {
    pub fn new(kind: &str) -> Self {
        let tokenizer = Arc::new(vocabulary(kind));
        Self { compiler: GrammarCompiler::new(tokenizer.clone()).unwrap(), tokenizer }
    }

    pub fn compile(&self, shape: Shape) -> Result<Constraint> {
        self.compiler.compile(&Grammar::new(&shape)?)
    }

    pub fn allowed(&self, constraint: &mut Constraint) -> Vec<u32> {
        let mut words = vec![u32::MAX; self.tokenizer.len() / 32 + 3];
        constraint.mask(&mut words).unwrap();
        (0..words.len() as u32 * 32).filter(|id| words[*id as usize / 32] >> (id % 32) & 1 == 1).collect()
    }

    /// Whether the masks let a model write `text` and then stop.
    pub fn can_write(&self, constraint: &Constraint, text: &str) -> bool {
        let (mut constraint, mut rest) = (constraint.clone(), text.as_bytes());
        while !rest.is_empty() {
            let fits = |id: &u32| {
                rest.starts_with(self.tokenizer.piece(*id)) && !self.tokenizer.piece(*id).is_empty()
            };
            let candidates = self.allowed(&mut constraint).into_iter().filter(fits);
            let Some(id) = candidates.max_by_key(|&id| self.tokenizer.piece(id).len()) else { return false };
            constraint.accept(id).unwrap();
            rest = &rest[self.tokenizer.piece(id).len()..];
        }
        self.allowed(&mut constraint).contains(&self.tokenizer.eos().unwrap())
    }

    /// Random allowed tokens until an end token. Half are punctuation, so that strings and lists end.
    pub fn babble(&self, constraint: &Constraint, random: &mut fastrand::Rng) -> String {
        let (mut constraint, mut ids) = (constraint.clone(), Vec::new());
        loop {
            let allowed = self.allowed(&mut constraint);
            assert!(allowed.iter().all(|&id| (id as usize) < self.tokenizer.len()));
            let text = self.tokenizer.decode(&ids[ids.len().saturating_sub(12)..]);
            let closes = |id: &u32| {
                let mut marks = ["\n</parameter>", "</arg_value>", "<|\"|>", "</think>", "<channel|>"].iter();
                let piece = self.tokenizer.piece(*id);
                let longest =
                    |mark: &str| (0..mark.len()).rfind(|&len| text.ends_with(&mark[..len])).unwrap();
                !piece.is_empty() && marks.any(|mark| mark.as_bytes()[longest(mark)..].starts_with(piece))
                    || matches!(piece, b"\"" | b"}" | b"]" | b",")
            };
            let closing: Vec<u32> = allowed.iter().copied().filter(closes).collect();
            let pool = if closing.is_empty() || random.u8(..8) == 0 { allowed } else { closing };
            let id = random.choice(pool).unwrap();
            if self.tokenizer.is_end_of_generation(id) || ids.len() > 20_000 {
                return self.tokenizer.decode(&ids);
            }
            constraint.accept(id).unwrap();
            ids.push(id);
        }
    }
}

#[test]
fn random_tokens_under_a_schema_are_valid() {
    let schema = json!({
        "type": "object",
        "properties": {"age": {"type": "integer", "minimum": 3, "maximum": 70}, "pet": {"$ref": "#/$defs/pet"}},
        "required": ["age", "pet"],
        "$defs": {"pet": {"enum": ["café cat", "犬"]}},
    });
    let mut random = fastrand::Rng::with_seed(2);
    for kind in ["qwen2", "gemma-spm"] {
        let writer = Writer::new(kind);
        let constraint = writer.compile(Shape::Json(schema.clone())).unwrap();
        for _ in 0..20 {
            let value: Value = serde_json::from_str(&writer.babble(&constraint, &mut random)).unwrap();
            assert!(
                (3..=70).contains(&value["age"].as_i64().unwrap()) && value.as_object().unwrap().len() == 2
            );
            assert!(value["pet"] == "café cat" || value["pet"] == "犬");
        }
        assert!(writer.can_write(&constraint, "{\n  \"age\": 5,\n  \"pet\": \"犬\"\n}"));
        assert!(!writer.can_write(&constraint, &format!("{{{}\"age\":5,\"pet\":\"犬\"}}", " ".repeat(30))));
    }
}

#[test]
fn gbnf_accepts_its_language_and_no_more() {
    let sums = "# Sums\nroot ::= sum \"=\" ws\nsum ::= term (ws [-+] ws term)*\n\
                term ::= [0-9]{1,3} |\n  \"(\" ws sum ws \")\"\nws ::= \" \"?";
    let cases: [(&str, &[&str], &[&str]); 5] = [
        (sums, &["1=", "(12 + (3-4)) - 567= "], &["", "1234=", "(1=", "1+="]),
        (r#"root ::= [a-z]+ "s" "\n"{2}"#, &["cats\n\n", "ss\n\n"], &["s\n\n", "cats\n"]),
        (r#"root ::= [^"\\\x00-\x1F/]* "\u00e9\"" ."#, &["長é\"\n", "é\"x"], &["/é\"x", "\té\"x"]),
        (r#"root ::= | "a" root "b""#, &["", "aabb"], &["aab", "abb"]),
        (r#"root ::= root "," item | item   item ::= "x"{2,}"#, &["xx,xxx"], &["xx,x"]),
    ];
    let writer = Writer::new("llama-bpe");
    for (source, good, bad) in cases {
        let constraint = writer.compile(Shape::Gbnf(source.into())).unwrap();
        good.iter()
            .for_each(|text| assert!(writer.can_write(&constraint, text), "{source} rejects {text:?}"));
        bad.iter()
            .for_each(|text| assert!(!writer.can_write(&constraint, text), "{source} accepts {text:?}"));
    }
}

#[test]
fn what_cannot_be_enforced_is_refused() {
    let gbnf = |source: &str| Shape::Gbnf(source.into());
    let chain: String = (0..5000).map(|n| format!("r{n} ::= r{}\n", n + 1)).collect();
    let writer = Writer::new("qwen2");
    for (shape, expected) in [
        (gbnf("root ::= \"a\"\nb ::= (\"b\""), "line 2"),
        (gbnf("root ::= missing"), "\"missing\""),
        (gbnf("start ::= \"a\""), "\"root\""),
        (gbnf("root ::= \"\\q\""), "escape"),
        (gbnf(&format!("root ::= {}", "(".repeat(9999))), "nested"),
        (gbnf(&format!("root ::= r0\n{chain}")), "too deeply"),
        (gbnf(&"#".repeat(2 << 20)), "1 MiB"),
        (
            Shape::Json(json!({"type": "array", "uniqueItems": true, "x-guidance": {"lenient": true}})),
            "uniqueItems",
        ),
        (Shape::Json(json!({"type": "integer", "minimum": 2, "maximum": 1})), "minimum"),
        (Shape::Json(json!({"$ref": "other.json"})), "other.json"),
        (Shape::Json(json!(7)), "must be an object"),
    ] {
        let message = writer.compile(shape).err().unwrap().to_string();
        assert!(message.contains(expected), "{expected}: {message}");
    }
}

#[test]
fn a_long_chain_of_references_does_not_overflow_the_stack() {
    let link = |n: usize| (n.to_string(), json!({"$ref": format!("#/$defs/{}", n + 1)}));
    let definitions: serde_json::Map<_, _> = (0..30_000).map(link).collect();
    assert!(
        Writer::new("qwen2")
            .compile(Shape::Json(json!({"$ref": "#/$defs/0", "$defs": definitions})))
            .is_err()
    );
}

#[test]
fn a_token_too_long_to_index_is_never_allowed() {
    let (mut metadata, long) = (crate::tokenizer::classic_sentencepiece(), "a".repeat(5000));
    metadata
        .insert("tokenizer.ggml.tokens", vec!["<unk>", "<s>", "</s>", "<0x21>", "▁", "a", "b", "aa", &long]);
    let tokenizer = Arc::new(Tokenizer::from_metadata(&metadata).unwrap());
    let writer = Writer { compiler: GrammarCompiler::new(tokenizer.clone()).unwrap(), tokenizer };
    assert_eq!(writer.allowed(&mut writer.compile(Shape::Gbnf("root ::= [ab]+".into())).unwrap()), [5, 6, 7]);
}

#[test]
fn an_ambiguous_grammar_fails_before_its_masks_get_slow() {
    let writer = Writer::new("qwen2");
    let word = writer.tokenizer.encode(" the", false, false);
    let bytes_until_failure = |source: &str| {
        let mut constraint = writer.compile(Shape::Gbnf(source.into())).unwrap();
        (0..1200).step_by(4).find_map(|bytes| {
            let step = |&id| constraint.mask(&mut [u32::MAX; 64]).and_then(|()| constraint.accept(id));
            word.iter().try_for_each(step).err().map(|error| (bytes, error.to_string()))
        })
    };
    let (bytes, message) = bytes_until_failure("root ::= e\ne ::= [a-z ] | [a-z ] e e | [a-z ] e").unwrap();
    assert!(bytes > 20 && message.contains("less ambiguous"), "{bytes}: {message}");
    assert_eq!(bytes_until_failure("root ::= root [a-z ] | [a-z ]"), None);
}

#[test]
fn repetitions_of_a_recursive_rule_are_counted_exactly() {
    let writer = Writer::new("qwen2");
    for (min, max) in [(0, 1), (0, 6), (3, 3), (5, 12)] {
        let source = format!("root ::= p{{{min},{max}}}\np ::= \"(\" p? \")\"");
        let constraint = writer.compile(Shape::Gbnf(source)).unwrap();
        for count in 0..14 {
            assert_eq!(writer.can_write(&constraint, &"()".repeat(count)), (min..=max).contains(&count));
        }
    }
}
