//! What a context shift keeps.

use dacapo::{Chat, Device, Message, Model, ModelOptions, Request, Sampling, SessionOptions};

use crate::{answer, fixture, open, random_prompt};

const BOS: u32 = 1;

#[test]
fn a_shift_drops_the_older_half_of_what_follows_the_kept_tokens() {
    let options = SessionOptions::new().context(32).deterministic(true);
    let mut session = open(fixture("llama")).session(&options).unwrap();
    let request = |prompt: &[u32], count| {
        Request::new(prompt)
            .sampling(Sampling::greedy())
            .ignore_end_of_text(true)
            .max_tokens(count)
            .logprobs(1)
    };
    // The first token, the prompt's length, the tokens to keep, and then those that stay and those that go.
    for (first, len, keep, kept, dropped) in [
        (BOS, 20, 0, 1, 16),
        (5, 20, 0, 1, 16),
        (BOS, 20, 8, 9, 12),
        (5, 20, 8, 8, 13),
        (BOS, 20, usize::MAX, 20, 7),
        (BOS, 31, usize::MAX, 31, 1),
    ] {
        let prompt = [vec![first], random_prompt(1, len - 1)].concat();
        let shifted = answer(&mut session, request(&prompt, 34 - len).context_shift(true).keep_tokens(keep));
        let mut left = [&prompt[..], &shifted.tokens[..33 - len]].concat();
        left.drain(kept..kept + dropped);
        // The context may be full, so the last token is scored from the logits.
        let scored = answer(&mut session, request(&left, 0).logits(left.len() - 1));
        let logits = &scored.logits[0].1;
        let expected =
            logits[shifted.tokens[33 - len] as usize] - logits.iter().map(|x| x.exp()).sum::<f32>().ln();
        assert!((shifted.logprobs[33 - len].chosen - expected).abs() < 1e-4, "keeping {keep} of {len}");
        assert_eq!(shifted.usage.dropped_tokens, dropped);
    }
}

#[test]
fn the_system_prompt_is_found_wherever_the_template_puts_it() {
    let turns = "{% for m in messages %}({{ m.role }}){{ m.content }}{% endfor %}(assistant)";
    let moved = "{% for m in messages[1:] %}({% if loop.last %}{{ messages[0].content }}:{% endif %}\
                 {{ m.content }}){% endfor %}";
    let messages = [("system", "rules"), ("user", "rules"), ("assistant", "b"), ("user", "c")];
    let messages = messages.map(|(role, content)| Message::new(role, content));
    for (template, first, expected) in
        [(turns, 0, "(system)rules(user)"), (turns, 1, "(user)"), (moved, 0, "(rules)(b)(rules:")]
    {
        let options = ModelOptions::new().device(Device::Cpu).threads(1).chat_template(template);
        let model = Model::open(fixture("llama"), &options).unwrap();
        let (chat, tokenizer) = (Chat::from_iter(&messages[first..]), model.tokenizer().unwrap());
        let turn = model.turn(&chat).unwrap();
        let count = model.system_prompt_tokens(&chat, &turn).unwrap();
        assert_eq!(tokenizer.decode(&tokenizer.encode(&turn.prompt)[1..=count]).trim_start(), expected);
    }
}
