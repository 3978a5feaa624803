//! An OIDC issuer on loopback, whose tokens `openssl` signs. It also answers as GitHub does to a job.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use serde_json::{Value, json};
use tempfile::TempDir;

pub const AUDIENCE: &str = "https://cache.example";
pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const KEYS_PATH: &str = "/keys?tenant=1";

#[derive(Default)]
struct Pages {
    bodies: HashMap<String, Vec<u8>>,
    /// The head of each request.
    heard: Vec<String>,
}

pub struct Issuer {
    pub url: String,
    folder: TempDir,
    pages: Arc<Mutex<Pages>>,
}

fn through(program: &str, arguments: &[&str], input: &[u8]) -> Vec<u8> {
    let mut child = Command::new(program)
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(input).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{program} {arguments:?}");
    output.stdout
}

pub fn base64(bytes: &[u8]) -> String {
    String::from_utf8(through("basenc", &["--base64url", "-w0"], bytes)).unwrap().replace('=', "")
}

pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs()
}

pub fn with(claims: &Value, changes: Value) -> Value {
    let mut changed = claims.as_object().unwrap().clone();
    changed.extend(changes.as_object().unwrap().clone());
    changed.retain(|_, value| !value.is_null());
    changed.into()
}

impl Issuer {
    /// It publishes the key `one`.
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let issuer = Self { url, folder: tempfile::tempdir().unwrap(), pages: Arc::default() };
        let pages = issuer.pages.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let head = Vec::from_iter(lines.take_while(|it| !it.is_empty())).join("\n");
                let mut pages = pages.lock().unwrap();
                let body = pages.bodies.get(head.split(' ').nth(1).unwrap_or_default()).cloned();
                pages.heard.push(head);
                drop(pages);
                let (status, body) = body.map_or((404, Vec::new()), |it| (200, it));
                let head = format!(
                    "HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {}\r\n\r\n",
                    body.len()
                );
                let _ = stream.write_all(&[head.as_bytes(), &body].concat());
            }
        });
        issuer.calls_itself(&issuer.url);
        issuer.publish(&["one"]);
        issuer
    }

    pub fn serve(&self, path: &str, body: impl Into<Vec<u8>>) {
        self.pages.lock().unwrap().bodies.insert(path.into(), body.into());
    }

    pub fn heard(&self, part: &str) -> usize {
        self.pages.lock().unwrap().heard.iter().filter(|it| it.contains(part)).count()
    }

    pub fn calls_itself(&self, name: &str) {
        let discovery = json!({ "issuer": name, "jwks_uri": format!("{}{KEYS_PATH}", self.url) });
        self.serve("/.well-known/openid-configuration", discovery.to_string());
    }

    fn key(&self, id: &str) -> String {
        let file: PathBuf = self.folder.path().join(id);
        if !file.exists() {
            std::fs::write(&file, through("openssl", &["genrsa", "2048"], b"")).unwrap();
        }
        file.to_str().unwrap().into()
    }

    pub fn publish(&self, ids: &[&str]) {
        let describe = |id: &&str| {
            let printed =
                through("openssl", &["rsa", "-noout", "-modulus", "-in", &self.key(id)], b"");
            let modulus = through("basenc", &["--base16", "-d"], &printed["Modulus=".len()..]);
            json!({ "kty": "RSA", "use": "sig", "alg": "RS256", "kid": id, "e": "AQAB", "n": base64(&modulus) })
        };
        let keys = Vec::from_iter(
            [json!({ "kty": "unheard-of" })].into_iter().chain(ids.iter().map(describe)),
        );
        self.serve(KEYS_PATH, json!({ "keys": keys }).to_string());
    }

    /// `how` are the options of `openssl dgst`.
    pub fn sign_as(&self, header: &Value, claims: &str, how: &[&str]) -> String {
        let signed =
            format!("{}.{}", base64(header.to_string().as_bytes()), base64(claims.as_bytes()));
        let signature =
            through("openssl", &[&["dgst", "-binary"], how].concat(), signed.as_bytes());
        format!("{signed}.{}", base64(&signature))
    }

    pub fn sign_with(&self, key: &str, header: &Value, claims: &str) -> String {
        let digest = format!("-sha{}", &header["alg"].as_str().unwrap()[2..]);
        self.sign_as(header, claims, &[&digest, "-sign", &self.key(key)])
    }

    pub fn sign_by(&self, key: &str, claims: &Value) -> String {
        self.sign_with(
            key,
            &json!({ "typ": "JWT", "alg": "RS256", "kid": key }),
            &claims.to_string(),
        )
    }

    pub fn sign(&self, claims: &Value) -> String {
        self.sign_by("one", claims)
    }

    fn registered(&self) -> Value {
        json!({ "iss": self.url, "aud": AUDIENCE, "iat": now(), "nbf": now() - 5, "exp": now() + 300, "jti": fastrand::u32(..).to_string() })
    }

    /// The claims that GitHub documents, for a push to the main branch.
    pub fn github(&self) -> Value {
        with(
            &self.registered(),
            json!({
                "sub": "repo:team/app:ref:refs/heads/main", "repository": "team/app", "repository_id": "74",
                "repository_owner": "team", "repository_owner_id": "65", "event_name": "push", "ref": "refs/heads/main",
                "ref_type": "branch", "sha": COMMIT, "run_id": "4711", "run_attempt": "1", "base_ref": "", "head_ref": "",
            }),
        )
    }

    /// The same for GitLab.
    pub fn gitlab(&self) -> Value {
        with(
            &self.registered(),
            json!({
                "sub": "project_path:team/tool:ref_type:branch:ref:main", "namespace_id": "72", "project_id": "20",
                "project_path": "team/tool", "pipeline_id": "574", "pipeline_source": "push", "job_id": "302", "ref": "main",
                "ref_type": "branch", "ref_protected": "true", "sha": COMMIT, "runner_id": 1, "user_identities": [{ "provider": "a" }],
            }),
        )
    }

    /// Trusts both systems' main branches, as `github` and as `gitlab`.
    pub fn rules(&self) -> String {
        rule(&self.url, "github", GITHUB) + &rule(&self.url, "gitlab", GITLAB)
    }
}

pub const GITHUB: &str = "repository_id = '74', repository_owner_id = '65', event_name = 'push', ref = 'refs/heads/main', ref_type = 'branch'";
pub const GITLAB: &str = "project_id = '20', pipeline_source = 'push', ref = 'main', ref_type = 'branch', ref_protected = 'true'";

pub fn rule(issuer: &str, principal: &str, claims: &str) -> String {
    format!(
        "[[access.oidc]]\nissuer = '{issuer}'\naudience = '{AUDIENCE}'\nclaims = {{ {claims} }}\nprincipal = '{principal}'\ntrusted = true\n"
    )
}
