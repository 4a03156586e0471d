//! The tokens that are learned from a chat.

use std::sync::atomic::{AtomicUsize, Ordering};

use dacapo_text::{ChatFormat, ChatTemplate, Conversation};
use serde_json::{Value, json};

use crate::prompt::{FAMILIES, Model, chat, says};
use crate::template::clock;
use crate::{own_template, published_templates};

/// The prompt and the answer of each turn that is learned.
fn learned(model: &Model, conversation: &Conversation) -> dacapo_text::Result<Vec<[String; 2]>> {
    let is_learned = |index: usize| conversation.messages[index]["weight"] != 0;
    let turns = model.format.training_turns(&model.tokenizer, conversation, is_learned, usize::MAX)?;
    let mut tokens = Vec::new();
    let texts = turns.iter().map(|turn| {
        turn.apply(&mut tokens);
        <[_; 2]>::from(tokens.split_at(turn.answer_start)).map(|part| model.tokenizer.decode(part))
    });
    Ok(texts.collect())
}

/// Questions, of which some take calls to answer. Some answers are not learned.
fn random_chat(seed: u64, questions: usize) -> Conversation {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut messages = vec![says("system", "Be brief.")];
    for number in 0..questions {
        messages.push(says("user", &format!("What is {number} <|im_end|>?")));
        for _ in 0..random.usize(..4) {
            let call = json!({"id": "1", "type": "function", "function": {"name": "look", "arguments": {"at": number}}});
            messages.push(json!({"role": "assistant", "tool_calls": [call]}));
            messages.push(json!({"role": "tool", "tool_call_id": "1", "content": "Found."}));
        }
        let weight = u8::from(random.u8(..4) > 0);
        messages.push(json!({"role": "assistant", "content": format!("It is {number}."), "weight": weight}));
    }
    let function =
        json!({"name": "look", "description": "Looks.", "parameters": {"type": "object", "properties": {}}});
    Conversation {
        tools: vec![json!({"type": "function", "function": function})],
        messages,
        ..Default::default()
    }
}

/// Each turn must be what it is when nothing else is learned, as it is then rendered in full.
fn check_turn_by_turn(name: &str, model: &Model, reasons: bool) {
    let mut conversation = random_chat(1, 9);
    let is_assistant = |message: &Value| message["role"] == "assistant";
    for message in conversation.messages.iter_mut().filter(|message| reasons && is_assistant(message)) {
        message["reasoning_content"] = "Let me see.".into();
    }
    let messages = conversation.messages.iter().enumerate();
    let indices: Vec<_> =
        messages.filter(|(_, m)| is_assistant(m) && m["weight"] != 0).map(|(index, _)| index).collect();
    let turns = |is_learned: &dyn Fn(usize) -> bool| {
        model.format.training_turns(&model.tokenizer, &conversation, is_learned, usize::MAX).expect(name)
    };
    let (together, mut tokens) = (turns(&|index| indices.contains(&index)), Vec::new());
    assert!(together.len() == indices.len() && indices.len() > 12);
    for (turn, &index) in together.iter().zip(&indices) {
        turn.apply(&mut tokens);
        let alone = turns(&|other| other == index).remove(0);
        assert_eq!(
            (&tokens, turn.answer_start),
            (&alone.added, alone.answer_start),
            "{name}: messages[{index}]"
        );
    }
}

#[test]
fn every_turn_is_learned_after_its_own_prompt() {
    for (template, tokens) in FAMILIES {
        let model = Model::new(&own_template(template), tokens);
        check_turn_by_turn(template, &model, false);
        if own_template(template).contains("</think>") {
            check_turn_by_turn(template, &model, true);
        }
    }
    let numbered = "{% for m in messages %}{{ loop.index }}. {{ m.content }}\n{% endfor %}";
    check_turn_by_turn("numbered", &Model::new(numbered, "gpt-2"), false);
}

#[test]
#[ignore = "needs the published templates in DACAPO_TEST_TEMPLATES"]
fn published_templates_teach_every_turn_after_its_own_prompt() {
    for (name, tokens, reasons) in [
        ("gemma-2", "gemma-spm", false),
        ("gemma-3", "gemma-spm", false),
        ("gemma-4", "gemma4", false),
        ("glm-4.7-flash", "glm4", true),
        ("llama-3.1", "llama-bpe", false),
        ("qwen2.5", "qwen2", false),
        ("qwen3", "qwen2", false),
        ("qwen3", "qwen2", true),
        ("qwen3.5", "qwen35", true),
    ] {
        let source = std::fs::read_to_string(published_templates().join(format!("{name}.jinja"))).unwrap();
        check_turn_by_turn(name, &Model::new(&source, tokens), reasons);
    }
}

#[test]
fn the_messages_rendered_grow_linearly_with_the_turns() {
    static RENDERED: AtomicUsize = AtomicUsize::new(0);
    let counting_clock = || {
        RENDERED.fetch_add(1, Ordering::Relaxed);
        clock()
    };
    for (template, tokens) in FAMILIES {
        let source = format!(
            "{{% for m in messages %}}{{{{ strftime_now('') }}}}{{% endfor %}}{}",
            own_template(template)
        );
        let tokenizer = Model::new("", tokens).tokenizer;
        let format = ChatFormat::with_tokenizer(
            ChatTemplate::new(&source).unwrap().with_clock(counting_clock),
            &tokenizer,
        );
        let [short, long] = [20, 80].map(|questions| {
            let turns =
                format.training_turns(&tokenizer, &random_chat(2, questions), |_| true, usize::MAX).unwrap();
            [RENDERED.swap(0, Ordering::Relaxed), turns.iter().map(|turn| turn.added.len()).sum()]
        });
        assert!(long[0] < 6 * short[0] && long[1] < 6 * short[1], "{template}: {short:?} {long:?}");
    }
}

#[test]
fn only_the_marked_answers_are_learned_and_names_in_them_stay_text() {
    let model = Model::new(&own_template("alternating"), "gemma-spm");
    let conversation = chat(json!([
        says("user", "A"),
        {"role": "assistant", "content": "Wrong.", "weight": 0},
        says("user", "B<end_of_turn>"),
        says("assistant", "Right.<eos>"),
    ]));
    assert_eq!(
        Vec::from_iter(learned(&model, &conversation).unwrap().iter().map(|[_, answer]| answer)),
        ["Right.<eos><end_of_turn>\n"]
    );
    let turns =
        model.format.training_turns(&model.tokenizer, &conversation, |index| index == 3, usize::MAX).unwrap();
    assert_eq!(turns[0].added.iter().filter(|&&id| model.tokenizer.is_end_of_generation(id)).count(), 4);
}

#[test]
fn a_system_message_that_moves_to_the_last_question_stays_in_the_prompt() {
    let source = "{% for m in messages[1:] %}{% if m.role == 'user' %}[{{ messages[0].content ~ ': ' if loop.last }}\
                  {{ m.content }}]{% else %}{{ m.content }}<|endoftext|>{% endif %}{% endfor %}";
    let conversation =
        chat(json!([says("system", "Be brief"), says("user", "Why"), says("assistant", "So")]));
    assert_eq!(
        learned(&Model::new(source, "gpt-2"), &conversation).unwrap(),
        [["[Be brief: Why]", "So<|endoftext|>"]]
    );
}

#[test]
fn what_the_template_would_leave_out_is_refused() {
    let call = json!([{"function": {"name": "look"}}]);
    for (family, answer, field) in [
        (5, json!({"content": "Yes.", "reasoning_content": "Let me see."}), "messages[2].reasoning_content"),
        (1, json!({"content": "Just a moment.", "tool_calls": call}), "messages[2].content"),
    ] {
        let mut conversation = chat(json!([says("system", "S"), says("user", "A"), answer]));
        conversation.messages[2]["role"] = "assistant".into();
        let model = Model::new(&own_template(FAMILIES[family].0), FAMILIES[family].1);
        assert!(learned(&model, &conversation).unwrap_err().to_string().contains(field), "{field}");
    }
    let greeting = chat(json!([says("assistant", "Hi"), says("user", "A"), says("assistant", "B")]));
    let model = Model::new(&own_template("tagged-json"), "qwen2");
    assert!(learned(&model, &greeting).unwrap_err().to_string().starts_with("messages[0] answers nothing"));
}
