//! Real proxies on free loopback ports.

use std::fs::{self, File};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use crate::network::Running;
use crate::{TestBox, eventually};

/// Stopped when dropped.
pub struct Proxy {
    pub address: SocketAddr,
    _process: Running,
    folder: TempDir,
}

impl Proxy {
    /// `command` is given the address to listen on, and a folder of its own.
    fn start(command: impl FnOnce(SocketAddr, &Path) -> Command) -> Self {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let folder = tempfile::tempdir().unwrap();
        let log = File::options().create(true).append(true).open(folder.path().join("log"));
        let (log, mut command) = (log.unwrap(), command(address, folder.path()));
        let process = command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
        let proxy = Self { address, _process: Running(process), folder };
        eventually("the proxy listens", || TcpStream::connect(address).is_ok());
        proxy
    }

    /// nginx with the manual's example, in front of the box. `listen` ends its `listen` directive, and
    /// `edit` changes the example. Its certificate is `box.pem` in the box's scratch folder.
    pub fn nginx(test_box: &TestBox, listen: &str, edit: impl FnOnce(String) -> String) -> Self {
        let manual = include_str!("../../../man/shippy-frontend.8.md");
        let example = manual.split("```nginx").nth(1).unwrap().split("```").next().unwrap();
        let example = edit(example.replace("127.0.0.1:7447", test_box.address()));
        let [certificate, key] = ["box.pem", "box.key"].map(|name| test_box.scratch(name));
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|it| format!("{it}_temp_path temporary;"));
        Self::start(|address, folder| {
            let config = format!(
                "daemon off; master_process off; pid pid; events {{}}
                 http {{ access_log log; {}
                    server {{ listen {address} {listen};
                        ssl_certificate {certificate:?}; ssl_certificate_key {key:?}; {example} }} }}",
                temporary.concat()
            );
            fs::write(folder.join("nginx.conf"), config).unwrap();
            let mut nginx = Command::new("nginx");
            nginx.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(folder);
            nginx
        })
    }

    /// `more` is lines of its configuration.
    pub fn tinyproxy(more: &str) -> Self {
        Self::start(|address, folder| {
            let (config, port) = (folder.join("tinyproxy.conf"), address.port());
            let lines = format!("Listen 127.0.0.1\nPort {port}\nTimeout 600\nLogLevel Connect");
            fs::write(&config, format!("{lines}\n{more}\n")).unwrap();
            let mut tinyproxy = Command::new("tinyproxy");
            tinyproxy.args(["-d", "-c"]).arg(config);
            tinyproxy
        })
    }

    pub fn microsocks() -> Self {
        Self::start(|address, _| {
            let mut microsocks = Command::new("microsocks");
            microsocks.args(["-i", "127.0.0.1", "-p", &address.port().to_string()]);
            microsocks
        })
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// What it has logged since the last call.
    pub fn take_log(&self) -> String {
        let path = self.folder.path().join("log");
        let log = fs::read_to_string(&path).unwrap();
        fs::write(path, "").unwrap();
        log
    }
}
