//! Tests of how a tar becomes a context.

use super::*;

/// Makes a context from a tar. Each of `members` is `name=content`, `name->target` for a symbolic link, `name=>target`
/// for a hard link, or `name/`.
pub fn context(members: &[&str]) -> Result<BuildContext> {
    let link = |kind, name, target: &str| Entry {
        link_target: target.into(),
        ..Entry::new(kind, name, 0o644)
    };
    let mut tar = Vec::new();
    for member in members {
        let mut content = "";
        let entry = if let Some((name, target)) = member.split_once("->") {
            link(EntryType::Symlink, name, target)
        } else if let Some((name, target)) = member.split_once("=>") {
            link(EntryType::Link, name, target)
        } else if let Some((name, text)) = member.split_once('=') {
            content = text;
            Entry {
                size: text.len() as u64,
                ..Entry::new(EntryType::Regular, name, 0o644)
            }
        } else {
            Entry::new(EntryType::Directory, member, 0o644)
        };
        tar.extend(entry.header().unwrap());
        tar.extend(content.as_bytes());
        tar.extend(bulkhead_tar::padding(entry.size));
    }
    BuildContext::read_tar(&std::env::temp_dir(), &tar[..])
}

#[test]
fn links_stay_within_the_context() {
    let files = context(&[
        "etc/passwd=ours",
        "up->../../etc",
        "absolute->/etc/passwd",
        "twin=>up/passwd",
        "up/new=through",
    ])
    .unwrap();
    for name in ["up/passwd", "absolute", "twin"] {
        assert_eq!(files.read_text(name).unwrap().as_deref(), Some("ours"));
    }
    assert_eq!(
        files.read_text("etc/new").unwrap().as_deref(),
        Some("through")
    );
}

#[test]
fn a_later_entry_replaces_an_earlier_one() {
    let files = context(&["a/b=old", "a=new"]).unwrap();
    assert_eq!(
        (
            files.read_text("a").unwrap().as_deref(),
            files.read_text("a/b").unwrap()
        ),
        (Some("new"), None)
    );
}

#[test]
fn a_tree_that_cannot_be_is_refused() {
    for (members, cause) in [
        (&["../a=x"][..], "escapes"),
        (&["a=>b"], "no file"),
        (&["a=x", "a/b=y"], "not a directory"),
    ] {
        assert!(
            context(members)
                .map(drop)
                .unwrap_err()
                .to_string()
                .contains(cause),
            "{cause}"
        );
    }
}

#[test]
fn an_ignored_dockerfile_is_read_and_then_dropped() {
    let mut files = context(&["dockerfile=FROM a", ".dockerignore=dockerfile"]).unwrap();
    assert_eq!(files.take_dockerfile(None).unwrap(), "FROM a");
    assert_eq!(files.index.names_in("".as_ref()), [".dockerignore"]);
}
