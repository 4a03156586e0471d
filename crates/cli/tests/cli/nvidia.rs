//! Opening NVIDIA's GPUs, with the real NVRTC and a driver that only pretends.

use std::path::Path;
use std::process::{Command, Output};

use crate::{Folder, succeeded};

struct Pretended(Folder);

impl Pretended {
    fn new() -> Self {
        let folder = Folder::new();
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../gpu/tests/fake_cuda.c");
        let mut gcc = Command::new("gcc");
        succeeded(
            gcc.args(["-shared", "-fPIC"])
                .arg(source)
                .arg("-o")
                .arg(folder.path("libcuda.so"))
                .output()
                .unwrap(),
        );
        Self(folder)
    }

    /// `fake_cuda.c` describes the `settings`.
    fn run(&self, settings: &str, arguments: &str) -> Output {
        let others = std::env::var("LD_LIBRARY_PATH").unwrap_or_default();
        let libraries = format!("{}:{others}", self.0.path("").display());
        self.0
            .command(arguments)
            .env("LD_LIBRARY_PATH", libraries)
            .env("FAKE_CUDA", settings)
            .output()
            .unwrap()
    }
}

#[test]
#[ignore = "needs gcc and NVRTC 13"]
fn what_cannot_work_is_an_error_with_its_remedy_and_auto_says_so_too() {
    let machine = Pretended::new();
    for (settings, words) in [
        ("13000 75 0 0 0", "is sm_75; choose a card from Ampere"),
        ("12020 86 0 0 0", "needs CUDA 12.4 or later; update the driver"),
        ("12060 120 0 0 0", "needs CUDA 12.8 or later; update the driver"),
        ("12080 86 0 0 0", "is too new for the driver; `pip install -U nvidia-cuda-nvrtc-cu12`"),
        ("13000 86 0 803 0", "restart the machine"),
        ("13000 86 0 0 200", "update the driver, or use an NVRTC that is no newer"),
    ] {
        let Output { status, stderr, .. } = machine.run(settings, "run -m m.gguf -p a -n 1 --device cuda");
        let message = String::from_utf8_lossy(&stderr);
        assert!(status.code() == Some(1) && message.contains(words), "{settings}: {message}");

        let (_, notes) = succeeded(machine.run(settings, "run -m m.gguf -p a -n 1"));
        assert!(notes.contains("note: running on the CPU: ") && notes.contains(words), "{settings}: {notes}");
    }
}

#[test]
#[ignore = "needs gcc, NVRTC 13 and numpy"]
fn a_model_takes_further_gpus_only_if_it_needs_them() {
    let machine = Pretended::new();
    for (name, layers) in [("small.gguf", "4"), ("large.gguf", "28")] {
        let mut python = Command::new("python3");
        python
            .args(["-m", "tools.generate.synth_gguf", "tools/specs/qwen3-1.7b.json"])
            .arg(machine.0.path(name));
        python.args(["--layers", layers, "--vocab", "1024", "--hollow"]);
        succeeded(python.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")).output().unwrap());
    }
    for (flags, devices, is_on_cpu) in [
        ("small.gguf", "CUDA0", false),
        ("small.gguf -mg 1", "CUDA1", false),
        ("small.gguf -ts 0,1", "CUDA1", false),
        ("small.gguf -sm none -ts 0,1", "CUDA1", false),
        ("small.gguf -sm layer", "CUDA1,CUDA0", false),
        ("small.gguf -sm row", "CUDA0,CUDA1", false),
        ("large.gguf", "CUDA0,CUDA1", false),
        ("large.gguf -ngl 99", "CUDA0,CUDA1", false),
        ("large.gguf -sm layer -ngl 20", "CUDA1,CUDA0", true),
        ("large.gguf -sm none", "CUDA0", true),
        ("large.gguf --device cuda", "CUDA0", true),
    ] {
        let (text, _) = succeeded(machine.run("13000 86 0 0 0 1", &format!("inspect -c 512 -m {flags}")));
        assert!(text.contains(&format!("Memory on {devices} (")), "{flags}: {text}");
        assert_eq!(text.contains("Memory on CPU"), is_on_cpu, "{flags}: {text}");
    }
    let refused = machine.run("13000 86 0 0 0 1", "inspect -m small.gguf -mg 0 -ts 0,1");
    assert!(String::from_utf8_lossy(&refused.stderr).contains("-mg 0 names a device to which -ts gives no"));
}

#[test]
#[ignore = "needs gcc and NVRTC 13, and 2 GiB of memory"]
fn an_integrated_gpu_has_all_that_the_host_can_give() {
    let machine = Pretended::new();
    let free_mib = |settings| -> u64 {
        let (listing, _) = succeeded(machine.run(settings, "devices"));
        let line =
            listing.lines().find(|line| line.contains("CUDA0: Pretended GeForce (sm_")).expect(&listing);
        line.trim_end_matches(" MiB free").rsplit(' ').next().unwrap().parse().unwrap()
    };
    // 256 MiB are kept for kernels, and the driver's total is the limit.
    assert_eq!([free_mib("13000 86 0 0 0"), free_mib("13000 121 1 0 0")], [1024 - 256, 2048 - 256]);
}
