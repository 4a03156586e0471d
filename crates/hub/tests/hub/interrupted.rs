//! A limit on a file's size kills a process in mid-write or, with its signal ignored, is a full disk.
#![cfg(target_os = "linux")]

use std::process::Command;
use std::{env, fs};

use dacapo_hub::Hub;

use crate::mock::{Mock, REPO, content};

const OLD: &str = "m-Q8_0.gguf";
const NEW: &str = "m-Q4_K_M.gguf";
const AS_CHILD: &str = "DACAPO_TEST_DOWNLOAD";

#[test]
fn neither_a_full_disk_nor_a_kill_leaves_a_model_or_harms_one() {
    // The limit binds a whole process, so the test runs itself again.
    if env::var_os(AS_CHILD).is_some() {
        let hub = Hub { token: None, offline: false, ..Hub::from_env().unwrap() };
        let error = hub.model(&format!("{REPO}:Q4_K_M").parse().unwrap(), &mut |_| ()).unwrap_err();
        return assert!(error.to_string().contains("make room"), "{error}");
    }
    for (trap, status, resumed_at) in [("trap '' XFSZ", Some(0), 0), ("ulimit -c 0", None, 512)] {
        let mock = Mock::new(&[OLD, NEW]);
        let old = mock.model(":Q8_0").unwrap();
        mock.state().commit = "b".repeat(40);

        let mut shell = Command::new("sh");
        shell.arg("-c").arg(format!("{trap}; ulimit -f 1; exec \"$0\" interrupted::"));
        shell.arg(env::current_exe().unwrap()).env(AS_CHILD, "1");
        shell.env("MODEL_ENDPOINT", &mock.hub.endpoint).env("LLAMA_CACHE", &mock.hub.cache);
        let output = shell.output().unwrap();
        assert_eq!(output.status.code(), status, "{output:?}");

        let count = |folder: &str| mock.folder().join(folder).read_dir().unwrap().count();
        assert_eq!(count(&format!("snapshots/{}", "b".repeat(40))), 0);
        assert_eq!(count("blobs"), if resumed_at == 0 { 1 } else { 2 });
        assert_eq!(fs::read(old).unwrap(), content(OLD));
        assert_eq!(fs::read_to_string(mock.folder().join("refs/main")).unwrap(), "a".repeat(40));

        assert_eq!(fs::read(mock.model(":Q4_K_M").unwrap()).unwrap(), content(NEW));
        assert_eq!(mock.state().downloads[1..], [(NEW.into(), 0), (NEW.into(), resumed_at)]);
    }
}
