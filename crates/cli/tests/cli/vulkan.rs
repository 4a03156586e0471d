//! When `--device auto` takes Vulkan. Here CUDA and HIP cannot be used, as their libraries are hidden.

use crate::{Folder, succeeded};

/// The back end that a model runs on, and the notes.
fn chosen(folder: &Folder, variables: &[(&str, &str)]) -> (String, String) {
    let (output, notes) = run(folder, "bench -m m.gguf -p 0 -n 1 -r 1 -o jsonl", variables);
    // The validation layers also write to standard output.
    let row = output.lines().find(|line| line.starts_with('{')).expect(&output);
    (serde_json::from_str::<serde_json::Value>(row).unwrap()["backends"].as_str().unwrap().into(), notes)
}

fn run(folder: &Folder, arguments: &str, variables: &[(&str, &str)]) -> (String, String) {
    let mut command = folder.command(arguments);
    command.env_remove("CUDA_VISIBLE_DEVICES").env("DACAPO_NVRTC", folder.path("nvrtc"));
    succeeded(command.envs(variables.iter().copied()).output().unwrap())
}

#[test]
#[ignore = "needs lavapipe as Vulkan's only device"]
fn software_is_listed_but_never_chosen() {
    let folder = Folder::new();
    assert!(folder.run("devices").0.contains("Vulkan0: llvmpipe"));
    let (backend, notes) = chosen(&folder, &[]);
    assert!(backend == "CPU" && !notes.contains("Vulkan"), "{backend}: {notes}");
}

#[test]
#[ignore = "needs a GPU with Vulkan"]
fn auto_runs_but_does_not_train_on_the_card() {
    let folder = Folder::new();
    let (backend, notes) = chosen(&folder, &[]);
    assert!(backend == "Vulkan" && notes.contains("experimental"), "{backend}: {notes}");

    let (backend, notes) = chosen(&folder, &[("CUDA_VISIBLE_DEVICES", "")]);
    assert!(backend == "CPU" && notes.contains("cannot obey CUDA_VISIBLE_DEVICES"), "{backend}: {notes}");

    folder.copy("perplexity.txt", "t.txt");
    let (plan, notes) = run(&folder, "finetune -m m.gguf -f t.txt -c 32 --dry-run", &[]);
    assert!(plan.contains("MiB on CPU") && notes.contains("cannot train"), "{plan}{notes}");
}
