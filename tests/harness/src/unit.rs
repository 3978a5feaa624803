//! Offers built by hand, and finding a unit's result as an honest client would.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use serde_json::json;
use shippy_api::http::{EXEC, OfferResponse};
use shippy_inputs::{BuildContext, Environment, Layout, Memo};
use shippy_unit::{
    Action, Blob, BlobId, Driver, Input, Key, Offer, Place, Read, Readings, RecipeFields, RecipeId,
    ToolchainId,
};
use shippy_unit::{Root, Rooted, UnitResult, Value};

use crate::http::Client;

pub static SYSROOT: LazyLock<PathBuf> = LazyLock::new(|| {
    let printed = Command::new("rustc").args(["--print", "sysroot"]).output().unwrap().stdout;
    String::from_utf8(printed).unwrap().trim_end().into()
});

static TOOLCHAIN: LazyLock<ToolchainId> =
    LazyLock::new(|| ToolchainId::of_bytes(&fs::read(SYSROOT.join("bin/rustc")).unwrap()));

/// A unit, what its sender says that it read and made, and the content of all those files.
#[derive(Clone)]
pub struct Unit {
    pub recipe: RecipeFields,
    pub readings: Readings,
    pub result: UnitResult,
    pub contents: BTreeMap<BlobId, Vec<u8>>,
    pub platform: Option<shippy_unit::Platform>,
}

/// A result that a client was served.
pub struct Served {
    pub key: Key,
    pub result: UnitResult,
    pub files: BTreeMap<String, Vec<u8>>,
}

impl Served {
    pub fn text(&self, name: &str) -> &str {
        std::str::from_utf8(&self.files[name]).unwrap()
    }
}

impl Unit {
    fn new(name: &str, action: Action) -> Self {
        let recipe = RecipeFields {
            toolchain: *TOOLCHAIN,
            action,
            directory: Root::Source.into(),
            source_name: None,
            workspace: Default::default(),
            variables: [("CARGO_PKG_NAME".into(), Rooted(name.into()))].into(),
            inputs: BTreeMap::new(),
        };
        let (result, contents) = Default::default();
        let readings = Readings([(Read::Preloads, Value::Absent)].into());
        Self { recipe, readings, result, contents, platform: None }
    }

    /// A build script in the shell's language. Its outputs go to `target/NAME/out`.
    pub fn script(name: &str, commands: &str) -> Self {
        let program: Place = format!("target/{name}/script").parse().unwrap();
        let mut unit = Self::new(name, Action::Script { program: program.clone() });
        unit.recipe.variables.insert("OUT_DIR".into(), Rooted(format!("<~target~>/{name}/out")));
        let blob = unit.blob(format!("#!/bin/sh -e\n{commands}\n"));
        unit.recipe.inputs.insert(program, Blob { executable: true, ..blob });
        unit
    }

    /// A compilation of `NAME.rs` into `target/deps`.
    pub fn compilation(name: &str, more_arguments: &str, source: &str) -> Self {
        let line = format!(
            "{name}.rs --crate-name {name} --emit dep-info,link --out-dir <~target~>/deps \
             -L dependency=<~target~>/deps {more_arguments}"
        );
        let arguments = line.split_whitespace().map(|word| Rooted(word.into())).collect();
        let mut unit = Self::new(name, Action::Compile { driver: Driver::Rustc, arguments });
        unit.result.dep_info = Some(Rooted::default());
        unit.depends_on(&format!("source/{name}.rs"), source)
    }

    fn blob(&mut self, content: impl AsRef<[u8]>) -> Blob {
        let digest = BlobId::of_bytes(content.as_ref());
        self.contents.insert(digest, content.as_ref().into());
        Blob { digest, executable: false }
    }

    /// Reads a file that its recipe names.
    pub fn depends_on(mut self, place: &str, content: impl AsRef<[u8]>) -> Self {
        let blob = self.blob(&content);
        self.recipe.inputs.insert(place.parse().unwrap(), blob);
        self.reads(place, content)
    }

    pub fn reads(mut self, place: &str, content: impl AsRef<[u8]>) -> Self {
        let blob = self.blob(content);
        self.finds(&format!("path:{place}"), Value::File(blob))
    }

    pub fn reads_variable(self, name: &str, value: &str) -> Self {
        self.finds(&format!("variable:{name}"), Value::Text(Rooted(value.into())))
    }

    pub fn finds(mut self, read: &str, value: Value) -> Self {
        self.readings.0.insert(read.parse().unwrap(), value);
        self
    }

    pub fn makes(mut self, name: &str, content: impl AsRef<[u8]>) -> Self {
        let blob = self.blob(content);
        self.result.files.insert(name.parse().unwrap(), blob);
        self
    }

    pub fn offer(&self) -> Offer {
        let recipe = self.recipe.clone().try_into().unwrap();
        Offer {
            recipe,
            readings: self.readings.clone(),
            result: self.result.clone(),
            locations: Default::default(),
            platform: self.platform.clone(),
        }
    }

    pub fn key(&self) -> Key {
        self.offer().key()
    }

    pub fn recipe_digest(&self) -> RecipeId {
        self.offer().recipe.digest()
    }

    /// Offers it, uploading what the box asks for.
    pub fn send(&self, client: &Client) -> OfferResponse {
        match client.offer(&self.offer()) {
            OfferResponse::Missing { blobs } => {
                for digest in blobs {
                    client.upload(&self.contents[&digest]);
                }
                let answer = client.offer(&self.offer());
                assert!(
                    !matches!(answer, OfferResponse::Missing { .. }),
                    "the box did not take it"
                );
                answer
            }
            answer => answer,
        }
    }

    /// Uploads every file that it reads or makes.
    pub fn upload(&self, client: &Client) -> &Self {
        self.contents.values().for_each(|content| _ = client.upload(content));
        self
    }

    /// Asks the box to run it. Dropping the connection hangs up.
    pub fn ask(&self, client: &Client) -> TcpStream {
        let body = json!({ "recipe": self.recipe, "readings": self.readings }).to_string();
        client.begin("POST", EXEC, &format!("Content-Length: {}", body.len()), body.as_bytes())
    }

    /// What the box serves to a client that has this unit's files and variables, and no others.
    pub fn find(&self, client: &Client) -> Option<Served> {
        let (_folder, layout) = Self::roots();
        let environment = self.lay_out(&layout);
        let memo = Memo::over(tempfile::tempfile().unwrap());
        let here = BuildContext {
            layout: &layout,
            environment: &environment,
            files: &memo,
            base: Root::Source,
        };

        let recipe = self.recipe_digest();
        client.lookup(recipe).into_iter().find_map(|candidate| {
            let readings = here.readings(&candidate.manifest).ok()?;
            let key = Key::new(recipe, &readings);
            let result = candidate.hints.contains(&key.hint()).then(|| client.fetch(key))??;
            let files = result.files.iter();
            let files = files
                .map(|(path, blob)| (path.to_string(), client.download(blob.digest).expect(200)));
            Some(Served { key, files: files.collect(), result })
        })
    }

    /// What a script leaves in one of its files, when it runs outside any sandbox.
    pub fn run_here(&self, file: &str) -> String {
        let (_folder, layout) = Self::roots();
        let (environment, recipe) = (self.lay_out(&layout), self.offer().recipe);
        let path = |place: &Place| layout.path(place).unwrap();
        let mut shell = Command::new("/bin/sh");
        shell.arg("-e").args(recipe.inputs.keys().map(path)).current_dir(path(&recipe.directory));
        assert!(shell.env_clear().envs(environment).status().unwrap().success());
        fs::read_to_string(path(&recipe.outputs().folder).join(file)).unwrap()
    }

    fn roots() -> (tempfile::TempDir, Layout) {
        let folder = tempfile::tempdir().unwrap();
        let own = [Root::Source, Root::Target, Root::Home];
        let own = own.map(|root| (root, folder.path().join(root.name())));
        own.iter().for_each(|(_, path)| fs::create_dir(path).unwrap());
        let layout = Layout::new(own.into_iter().chain([(Root::Toolchain, SYSROOT.clone())]));
        (folder, layout.unwrap())
    }

    fn lay_out(&self, layout: &Layout) -> Environment {
        let inputs = self.offer().inputs().unwrap();
        fs::create_dir_all(layout.path(&self.offer().recipe.outputs().folder).unwrap()).unwrap();
        for (place, input) in &inputs.tree {
            let path = layout.path(place).unwrap();
            let write = |content: &[u8], executable| {
                let mode = Permissions::from_mode(if executable { 0o755 } else { 0o644 });
                fs::write(&path, content).and_then(|()| fs::set_permissions(&path, mode))
            };
            let made = match input {
                Input::Folder => fs::create_dir_all(&path),
                Input::File(blob) => write(&self.contents[&blob.digest], blob.executable),
                Input::Unopened(file) => write(&vec![b'?'; file.bytes as usize], file.executable),
                Input::Unread => write(b"", false),
                Input::Link(text) => std::os::unix::fs::symlink(layout.expand(text), &path),
                Input::UnreadLink => std::os::unix::fs::symlink(place.path.name(), &path),
            };
            made.unwrap();
        }
        let variables = inputs.variables.iter().chain(&self.recipe.variables);
        let variables = variables.map(|(name, value)| (name.into(), layout.expand(value).into()));
        let path = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
        variables.chain([("PATH".into(), path.into())]).collect()
    }
}
