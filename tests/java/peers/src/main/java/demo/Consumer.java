package demo;

import java.util.HashMap;
import java.util.Map;
import java.util.Scanner;
import org.apache.dubbo.config.SslConfig;
import org.apache.dubbo.config.bootstrap.DubboBootstrap;

/**
 * A consumer, configured by {@code dubbo.*} properties. It runs on Dubbo 2.7 and later, and obeys
 * two commands on its standard input.
 *
 * <pre>
 * start JOURNAL TARGET SHAPE DELAY_MS THREADS CALLS
 * stop JOURNAL
 * </pre>
 */
public final class Consumer {
  private Consumer() {}

  /** Runs until its input ends. */
  public static void main(String[] args) {
    String certificate = System.getProperty("demo.certificate");
    if (certificate != null) {
      SslConfig tls = new SslConfig();
      tls.setClientTrustCertCollectionPath(certificate);
      tls.setClientKeyCertChainPath(certificate);
      tls.setClientPrivateKeyPath(System.getProperty("demo.key"));
      DubboBootstrap.getInstance().ssl(tls);
    }
    Map<String, Target> targets = new HashMap<>();
    Map<String, Job> jobs = new HashMap<>();
    Scanner input = new Scanner(System.in);
    while (input.hasNextLine()) {
      String[] words = input.nextLine().split("\t");
      if (words[0].equals("stop")) {
        jobs.get(words[1]).stop();
        continue;
      }
      Target target = targets.computeIfAbsent(words[2], Target::new);
      Job job = new Job(new Journal(words[1]), target, words[3], Long.parseLong(words[4]));
      jobs.put(words[1], job);
      new Thread(() -> job.run(Integer.parseInt(words[5]), Long.parseLong(words[6]))).start();
    }
    Runtime.getRuntime().halt(0);
  }
}
