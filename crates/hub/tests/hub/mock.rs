//! A hub with one repository, which can be told to misbehave.
//!
//! The entries of a listing follow the documentation of huggingface.js (`ListFileEntry`), rate limits and the
//! `resolve-cache` route that of the Hub (docs/hub/rate-limits), and error headers what `huggingface_hub` reads.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use dacapo_hub::{Error, Hub};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use sha1::Sha1;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

pub const REPO: &str = "ada/tiny";
const PAGE_LEN: usize = 3;

#[derive(Default)]
pub struct State {
    pub commit: String,
    pub files: BTreeMap<String, Vec<u8>>,
    /// The token without which files are refused.
    pub gate: Option<&'static str>,
    /// Hangs up after this many bytes of each download.
    pub cut_after: Option<usize>,
    /// Answers 404 to this download and the later ones, counted from 0.
    pub vanish_at: Option<usize>,
    /// Answers 503 to this many requests.
    pub outages: usize,
    /// Answers every request with this status and header.
    pub refusal: Option<(u16, &'static str)>,
    /// Lists the files of `main`, and answers 404 for a commit's.
    pub lists_only_branches: bool,
    /// What `main` becomes once its files have been listed.
    pub next_commit: Option<String>,
    pub ignores_ranges: bool,
    pub corrupts: bool,
    pub requests: usize,
    /// The path and the offset of each download.
    pub downloads: Vec<(String, usize)>,
    pub saw_token: bool,
    pub storage_saw_token: bool,
}

pub struct Mock {
    pub hub: Hub,
    state: Arc<Mutex<State>>,
    _cache: TempDir,
}

impl Mock {
    /// Each file holds [`content`].
    pub fn new(paths: &[&str]) -> Self {
        Self::with_files(paths.iter().map(|path| (path.to_string(), content(path))).collect())
    }

    pub fn with_files(files: BTreeMap<String, Vec<u8>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let state = Arc::new(Mutex::new(State { commit: "a".repeat(40), files, ..State::default() }));
        let shared = state.clone();
        thread::spawn(move || {
            listener.incoming().flatten().for_each(|stream| serve(stream, port, &mut shared.lock().unwrap()));
        });
        let cache = TempDir::new().unwrap();
        let hub = Hub {
            cache: cache.path().into(),
            endpoint: format!("http://127.0.0.1:{port}"),
            second_cache: None,
            token: None,
            withholds_token: false,
            check_timeout: Duration::from_secs(60),
            timeout: Duration::from_secs(60),
            offline: false,
        };
        Self { hub, state, _cache: cache }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Asks for the repository's name followed by `suffix`.
    pub fn model(&self, suffix: &str) -> Result<PathBuf, Error> {
        self.hub.model(&format!("{REPO}{suffix}").parse().unwrap(), &mut |_| ())
    }

    pub fn error(&self, suffix: &str) -> String {
        self.model(suffix).unwrap_err().to_string()
    }

    pub fn folder(&self) -> PathBuf {
        self.hub.cache.join("models--ada--tiny")
    }

    pub fn downloaded(&self) -> Vec<String> {
        self.state().downloads.iter().map(|(path, _)| path.clone()).collect()
    }
}

/// 1,000 bytes that differ from path to path.
pub fn content(path: &str) -> Vec<u8> {
    path.bytes().cycle().zip(0..1000).map(|(byte, index)| byte.wrapping_add((index / 7) as u8)).collect()
}

pub fn sha256(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

fn is_large(path: &str) -> bool {
    path.ends_with(".gguf") || path.ends_with(".safetensors")
}

/// For a large file, Git holds only a pointer.
fn entry((path, bytes): (&String, &Vec<u8>)) -> Value {
    let pointer = format!("oid sha256:{}\nsize {}\n", sha256(bytes), bytes.len());
    let stored = if is_large(path) { pointer.as_bytes() } else { bytes };
    let git = Sha1::new_with_prefix(format!("blob {}\0", stored.len())).chain_update(stored).finalize();
    let mut entry = json!({"type": "file", "path": path, "size": bytes.len(), "oid": format!("{git:x}")});
    if is_large(path) {
        entry["lfs"] = json!({"oid": sha256(bytes), "size": bytes.len(), "pointerSize": pointer.len()});
        entry["xetHash"] = sha256(stored).into();
    }
    entry
}

fn serve(mut stream: TcpStream, port: u16, state: &mut State) {
    let head: Vec<_> =
        BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let header = |name: &str| head.iter().find_map(|line| line.strip_prefix(name));
    let target = head[0].split(' ').nth(1).unwrap();
    let mut reply = |status: u16, headers: &str, body: &[u8], sent: usize| {
        let head = format!(
            "HTTP/1.1 {status} X\r\n{headers}connection: close\r\ncontent-length: {}\r\n\r\n",
            body.len()
        );
        stream.write_all(&[head.as_bytes(), &body[..sent.min(body.len())]].concat()).unwrap();
    };

    state.requests += 1;
    let (api, resolve) = (format!("/api/models/{REPO}"), format!("/{REPO}/resolve/{}/", state.commit));
    let small = format!("/api/resolve-cache/models/{REPO}/{}/", state.commit);
    let tree = format!("{api}/tree/{}", if state.lists_only_branches { "main" } else { &state.commit });
    let token = header("authorization: Bearer ");
    state.saw_token |= token.is_some();
    let path = if state.outages > 0 {
        state.outages -= 1;
        return reply(503, "", b"", 0);
    } else if let Some((status, header)) = state.refusal {
        return reply(status, &format!("{header}\r\n"), b"", 0);
    } else if target == format!("{api}/revision/main") {
        return reply(200, "", json!({"sha": state.commit}).to_string().as_bytes(), usize::MAX);
    } else if let Some(query) = target.strip_prefix(&format!("{tree}?recursive=true")) {
        let start = query.strip_prefix("&cursor=").map_or(0, |cursor| cursor.parse().unwrap());
        let folder = json!({"type": "directory", "path": "old-Q4_K_M.gguf", "size": 0, "oid": state.commit});
        let page: Value = state.files.iter().skip(start).take(PAGE_LEN).map(entry).chain([folder]).collect();
        let next = format!("{tree}?recursive=true&cursor={}", start + PAGE_LEN);
        let link = format!("link: <http://127.0.0.1:{port}{next}>; rel=\"next\"\r\n");
        let headers = if start + PAGE_LEN < state.files.len() { &link } else { "" };
        if let Some(commit) = state.next_commit.take() {
            state.commit = commit;
        }
        return reply(200, headers, page.to_string().as_bytes(), usize::MAX);
    } else if target.starts_with(&format!("{api}/tree/")) {
        return reply(404, "", b"", 0);
    } else if state.gate.is_some() && token != state.gate && !target.starts_with("/storage/") {
        return reply(if token.is_some() { 403 } else { 401 }, "x-error-code: GatedRepo\r\n", b"", 0);
    } else if let Some(path) = target.strip_prefix(&resolve) {
        // The same listener under another name stands for the storage host.
        let (status, place) =
            if is_large(path) { (302, format!("http://localhost:{port}/storage/")) } else { (307, small) };
        return reply(status, &format!("location: {place}{path}\r\n"), b"", 0);
    } else if let Some(path) = target.strip_prefix(&small) {
        path
    } else if let Some(path) = target.strip_prefix("/storage/") {
        state.storage_saw_token |= header("authorization: ").is_some();
        path
    } else {
        return reply(401, "x-error-code: RepoNotFound\r\n", b"", 0);
    };

    if state.vanish_at.is_some_and(|count| state.downloads.len() >= count) {
        return reply(404, "", b"", 0);
    }
    let path = percent_decode_str(path).decode_utf8().unwrap().into_owned();
    let range = header("range: bytes=").filter(|_| !state.ignores_ranges);
    let offset = range.map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
    let mut body = state.files[&path][offset..].to_vec();
    body[0] ^= u8::from(state.corrupts);
    state.downloads.push((path, offset));
    reply(if range.is_some() { 206 } else { 200 }, "", &body, state.cut_after.unwrap_or(usize::MAX));
}
