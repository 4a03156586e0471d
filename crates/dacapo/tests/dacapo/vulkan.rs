//! A model for which `Device::Auto` has chosen Vulkan.

use dacapo::{Device, FinetuneOptions, Model, ModelOptions, TrainingData};

#[test]
#[ignore = "needs a GPU with Vulkan, and no CUDA"]
fn a_model_on_the_card_is_trained_on_the_next_device() {
    let open = |device| Model::open(crate::fixture("llama"), &ModelOptions::new().device(device)).unwrap();
    let model = open(Device::Auto);
    if model.device().device != Device::Vulkan {
        return println!("skipped: auto has chosen {}", model.device().name);
    }
    let (text, options) = ("A fugue has a subject. ".repeat(20), FinetuneOptions::new().context(32));
    let mut run = model.finetune(TrainingData::Text(&text), &options).unwrap();
    assert!(run.notes().iter().any(|note| note.contains("cannot train")), "{:?}", run.notes());
    assert!(run.step().unwrap().unwrap().loss > 0.0);

    let refusal = open(Device::Vulkan).finetune(TrainingData::Text(&text), &options).err().unwrap();
    assert!(refusal.to_string().contains("cannot train"), "{refusal}");
}
