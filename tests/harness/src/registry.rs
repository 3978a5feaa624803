//! A registry inside a checkout, which stands in for the public one.

use std::fs;

use serde_json::json;

use crate::Checkout;

pub const REPLACES_THE_PUBLIC: &str = "source.crates-io.replace-with = 'local'";

impl Checkout {
    /// Packs `packages/NAME-VERSION` into the registry. `more` ends its manifest.
    pub fn publish(&self, name: &str, version: &str, dependency: Option<&str>, more: &str) {
        let head = format!("[package]\nname = '{name}'\nversion = '{version}'\nedition = '2021'\n");
        let uses = dependency.map(|it| format!("[dependencies]\n{it} = '1'\n")).unwrap_or_default();
        self.write(format!("packages/{name}-{version}/Cargo.toml"), format!("{head}{uses}{more}"));
        let archive = format!("registry/{name}-{version}.crate");
        let pack = format!(
            "mkdir -p registry && tar -czf {archive} -C packages {name}-{version} && sha256sum {archive}"
        );
        let sum = self.command("sh").args(["-c", &pack]).output().unwrap().stdout;
        let sum = String::from_utf8_lossy(&sum[..64]);
        let dependencies = Vec::from_iter(dependency.map(|it| {
            json!({ "name": it, "req": "1", "features": [], "optional": false, "default_features": true })
        }));
        let entry = json!({ "name": name, "vers": version, "deps": dependencies, "cksum": sum, "features": {} });
        let index = format!("registry/index/{}/{}/{name}", &name[..2], &name[2..4]);
        let earlier = fs::read_to_string(self.root.join(&index)).unwrap_or_default();
        self.write(index, format!("{earlier}{entry}\n"));
    }

    /// Has cargo use that registry, with a home of its own.
    pub fn with_registry(&self) -> Self {
        let config = format!("{REPLACES_THE_PUBLIC}\nsource.local.local-registry = 'registry'");
        self.write(".cargo/config.toml", config);
        self.with("CARGO_HOME", self.scratch("cargo"))
    }
}
