//! The AMD back end without a card. These need ROCm's libraries in `DACAPO_HIP`, and HIP's headers in `C_INCLUDE_PATH`.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use crate::{Folder, succeeded};

fn rocm() -> PathBuf {
    std::env::var_os("DACAPO_HIP").expect("DACAPO_HIP names the folder of ROCm's libraries").into()
}

fn with_the_real_runtime(folder: &Folder, arguments: &str) -> Output {
    folder.command(arguments).env("DACAPO_HIP", rocm()).env("HIP_VISIBLE_DEVICES", "-1").output().unwrap()
}

/// A machine with the real compiler, and a runtime that pretends to have a gfx1151 on which kernels do nothing.
struct Pretended(Folder);

impl Pretended {
    fn new() -> Self {
        let folder = Folder::new();
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../gpu/tests/fake_hip.c");
        let mut gcc = Command::new("gcc");
        gcc.args(["-D__HIP_PLATFORM_AMD__", "-shared", "-fPIC"]);
        succeeded(gcc.arg(source).arg("-o").arg(folder.path("libamdhip64.so.6")).output().unwrap());
        for name in rocm().read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap())
        {
            if name.starts_with("libhiprtc") {
                std::os::unix::fs::symlink(rocm().join(&name), folder.path(&name)).unwrap();
            }
        }
        Self(folder)
    }

    fn run(&self, arguments: &str) -> (String, String) {
        let mut command = self.0.command(arguments);
        succeeded(command.env("DACAPO_HIP", self.0.path("")).env("LD_LIBRARY_PATH", rocm()).output().unwrap())
    }

    fn micro_batches(&self, flags: &str) -> Vec<u64> {
        let (rows, _) = self.run(&format!("bench -m m.gguf --device HIP0 -n 0 -r 1 -o jsonl {flags}"));
        let size =
            |row| serde_json::from_str::<serde_json::Value>(row).unwrap()["n_ubatch"].as_u64().unwrap();
        rows.lines().map(size).collect()
    }
}

#[test]
#[ignore = "needs HIP's runtime"]
fn without_a_card_the_reason_is_given_and_auto_takes_the_cpu() {
    let folder = Folder::new();
    let (listing, _) = succeeded(with_the_real_runtime(&folder, "devices"));
    let line = listing.lines().find(|line| line.starts_with("hip ")).unwrap();
    let reason = ["finds no AMD GPU (hipError", "/dev/kfd", "--device cpu", "not yet run on hardware"];
    assert!(line.contains("not available") && reason.iter().all(|words| line.contains(words)), "{line}");

    let run = "run -m m.gguf -p a -n 8 --temp 0";
    let (text, notes) = succeeded(with_the_real_runtime(&folder, run));
    assert_eq!(text, folder.run(&format!("{run} --device cpu")).0);
    assert!(notes.contains("running on the CPU: "), "{notes}");

    for arguments in [&format!("{run} --device hip"), "ops test -b HIP0"] {
        let Output { status, stderr, .. } = with_the_real_runtime(&folder, arguments);
        let message = String::from_utf8_lossy(&stderr);
        assert!(status.code() == Some(1) && message.contains(reason[0]), "{arguments}: {message}");
    }
}

#[test]
#[ignore = "needs hipRTC"]
fn kernels_lists_wmma_dots_and_no_spills_for_gfx1151() {
    let output = with_the_real_runtime(&Folder::new(), "kernels -m m.gguf --target gfx1151 -ub 32");
    let (table, _) = succeeded(output);
    assert!(table.starts_with("threads  registers  shared bytes  spilled bytes  WMMA  dots  kernel\n"));
    let rows: Vec<Vec<_>> = table.lines().skip(1).map(|line| line.split_whitespace().collect()).collect();
    assert!(rows.iter().all(|row| row[3] == "0"), "{table}");
    for (kernel, column) in [("gemm", 4), ("attention_prefill_wmma", 4), ("gemv", 5)] {
        let counts: Vec<_> = rows.iter().filter(|row| row[6] == kernel).map(|row| row[column]).collect();
        assert!(!counts.is_empty() && !counts.contains(&"0"), "{kernel}: {table}");
    }
}

#[test]
#[ignore = "needs HIP's headers and hipRTC"]
fn a_gfx1151_is_called_experimental_and_benchmarked_at_2048() {
    let machine = Pretended::new();
    let (listing, _) = machine.run("devices");
    let line = listing.lines().find(|line| line.contains("HIP0: Pretended Radeon (gfx1151")).unwrap();
    assert!(line.contains("experimental, not yet run on hardware"), "{line}");
    let (report, notes) = machine.run("inspect -m m.gguf");
    assert!(report.contains("Memory on HIP0") && notes.contains("experimental"), "{report}{notes}");

    assert_eq!(machine.micro_batches("-p 4096,512"), [2048, 512]);
    assert_eq!(machine.micro_batches("-p 4096 -ub 256,512,1024"), [256, 512, 1024]);
}
