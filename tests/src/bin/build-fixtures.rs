//! Builds the Java and Go peers ahead of the tests, which would otherwise wait for them.

fn main() {
    std::thread::scope(|scope| {
        scope.spawn(ebbgate_tests::java::build);
        ebbgate_tests::go::build();
    });
}
