//! Matches the names of functions and variables with the shorter names that users give them.

use linux::elf::ElfSymbol;

const ANONYMOUS_NAMESPACE: &str = "(anonymous namespace)";
/// The words that compilers append, after a dot, to the name of a part or a copy of a function.
const COPY_SUFFIXES: &[&str] =
    &["cold", "part", "isra", "constprop", "lto_priv", "llvm", "localalias", "_omp_fn", "abi0"];

/// A demangled name without its return type, its parameters and any suffix such as `.cold`.
#[derive(Default)]
struct ShortenedName {
    with_type_arguments: String,
    plain: String,
}

impl ShortenedName {
    fn new(name: &str) -> Self {
        let mut short = Self::default();
        let mut rest = name;
        while let Some(first) = rest.chars().next() {
            let follows_operator = short.plain.ends_with("operator");
            let (length, is_type_argument) = match first {
                '(' if rest.starts_with(ANONYMOUS_NAMESPACE) => (ANONYMOUS_NAMESPACE.len(), false),
                '(' | '[' if follows_operator && rest[1..].starts_with([')', ']']) => (2, false),
                '<' | '>' | '-' | ' ' if follows_operator => {
                    (rest.find(|letter| !"<>=-* ".contains(letter)).unwrap_or(rest.len()), false)
                }
                // Go writes a method as `main.(*Store).Save`, and Rust as `<Store as Drop>::drop`.
                '(' | '<' if short.plain.is_empty() || short.plain.ends_with('.') => (bracketed_length(rest), false),
                '(' => break,
                '.' if is_copy_suffix(&rest[1..]) => break,
                '{' => (bracketed_length(rest), false),
                '<' | '[' => (bracketed_length(rest), true),
                // What came before was the return type, which only a template has in its name.
                ' ' => {
                    short = Self::default();
                    rest = &rest[1..];
                    continue;
                }
                _ => (first.len_utf8(), false),
            };
            let (piece, after) = rest.split_at(length);
            short.with_type_arguments += piece;
            if is_type_argument {
                // Rust writes `parse::<u8>`.
                short.plain.truncate(short.plain.trim_end_matches("::").len());
            } else {
                short.plain += piece;
            }
            rest = after;
        }
        short
    }
}

fn is_copy_suffix(text: &str) -> bool {
    let word = text.split('.').next().unwrap_or(text);
    COPY_SUFFIXES.contains(&word) || word.starts_with(|first: char| first.is_ascii_digit())
}

/// The length of the brackets with which a text starts, including everything between them.
fn bracketed_length(text: &str) -> usize {
    let mut depth = 0;
    for (index, letter) in text.char_indices() {
        match letter {
            '<' | '(' | '[' | '{' => depth += 1,
            '>' if text[..index].ends_with('-') => {}
            '>' | ')' | ']' | '}' if depth <= 1 => return index + 1,
            '>' | ')' | ']' | '}' => depth -= 1,
            _ => {}
        }
    }
    text.len()
}

/// A demangled name without any types, and without a suffix such as `.cold` that the compiler gave to a part or a copy
/// of the function.
pub fn plain_function_name(name: &str) -> String {
    ShortenedName::new(name).plain
}

/// A symbol's name as a user would type it. See [`plain_function_name`].
pub fn short_name(symbol: &ElfSymbol) -> String {
    plain_function_name(&symbol.name())
}

/// Whether a symbol has the name that a user gave. See [`is_name_for`].
pub fn matches_name(symbol: &ElfSymbol, wanted: &str) -> bool {
    symbol.raw_name == wanted || is_name_for(wanted, &symbol.name())
}

/// Whether the name that a user gave stands for a demangled name. It may leave out leading namespaces, the parameters,
/// and a template's return type and arguments. One that ends in `::*` stands for everything in a namespace.
pub fn is_name_for(wanted: &str, name: &str) -> bool {
    if let Some(namespace) = wanted.strip_suffix('*').filter(|start| start.ends_with("::")) {
        return is_in_namespace(name, namespace);
    }
    // This test spares nearly all symbols the rest.
    let mut words = wanted.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
    if !words.all(|word| name.contains(word)) {
        return false;
    }
    let ShortenedName { with_type_arguments, plain } = ShortenedName::new(name);
    let ends_so = |name: &str, wanted: &str, separators: &[&str]| {
        let rest = name.strip_suffix(wanted);
        rest.is_some_and(|rest| rest.is_empty() || separators.iter().any(|separator| rest.ends_with(separator)))
    };
    ends_so(name, wanted, &["::"])
        || ends_so(&plain, wanted, &["::", ".", "/"])
        || ends_so(&with_type_arguments.replace(' ', ""), &wanted.replace(' ', ""), &["::", "."])
        // This is a package of Go, or a function with the closures in it.
        || name.strip_prefix(wanted).is_some_and(|rest| rest.starts_with('.'))
}

/// Whether a demangled name is in a namespace. A Rust method has its type and its trait in angle brackets, and belongs
/// to the namespaces of both.
fn is_in_namespace(name: &str, namespace: &str) -> bool {
    let name = name.split('(').next().unwrap_or(name);
    name.match_indices(namespace)
        .any(|(start, _)| !name[..start].ends_with(|last: char| last.is_alphanumeric() || last == '_'))
}

/// Whether a symbol is the entry point of the named function. Unlike [`matches_name`], it rejects the parts that a
/// compiler has split off the function.
pub fn is_entry_point_named(symbol: &ElfSymbol, wanted: &str) -> bool {
    matches_name(symbol, wanted)
        && (symbol.raw_name == wanted || !symbol.raw_name.contains(".cold") && !symbol.raw_name.contains(".part"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    #[test]
    fn types_and_clone_suffixes_are_left_out() {
        for (name, short) in [
            ("deflate.constprop.0", "deflate"),
            ("shapes::area(int, int) [clone .cold]", "shapes::area"),
            ("(anonymous namespace)::step(long)", "(anonymous namespace)::step"),
            ("unsigned long ns::Box<int (*)(int)>::get<2>() const", "ns::Box::get"),
            ("label[abi:cxx11](int)", "label"),
            ("Grid::operator()(int, int)", "Grid::operator()"),
            ("operator<<(std::ostream&, Grid const&)", "operator<<"),
            ("operator new(unsigned long)", "operator new"),
            ("<app::Store as core::ops::Drop>::drop", "<app::Store as core::ops::Drop>::drop"),
            ("app::parse::<fn() -> u8>", "app::parse"),
            ("main.(*Store[...]).Save", "main.(*Store[...]).Save"),
            ("main", "main"),
        ] {
            assert_eq!(plain_function_name(name), short);
        }
    }

    #[test]
    fn a_template_is_named_with_or_without_its_types() {
        let name = "std::pair<int, int> ns::twice<std::pair<int, int> >(std::pair<int, int>)";
        for wanted in [name, "twice", "ns::twice", "ns::twice<std::pair<int,int>>"] {
            assert!(is_name_for(wanted, name), "{wanted}");
        }
        for wanted in ["wice", "ns", "pair", "twice<int>", "other::twice"] {
            assert!(!is_name_for(wanted, name), "{wanted}");
        }
    }

    #[test]
    fn a_namespace_has_its_functions_and_methods_and_not_those_of_a_longer_name() {
        let inside = |name| is_in_namespace(name, "shapes::");
        assert!(
            ["shapes::area(int)", "app::shapes::a::b", "<shapes::Disc as core::ops::Drop>::drop"]
                .into_iter()
                .all(inside)
        );
        assert!(!["my_shapes::area", "shapes", "draw(shapes::Disc)"].into_iter().any(inside));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_name_is_matched_by_itself_and_shortened_without_a_panic(name in r"(operator|::|[ab<>()\[\]{}. é-]){1,20}") {
            prop_assert!(is_name_for(&name, &name));
            prop_assert!(plain_function_name(&name).len() <= name.len());
        }
    }
}
