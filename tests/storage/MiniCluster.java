import java.io.File;
import java.nio.file.Files;
import java.nio.file.Path;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.hdfs.MiniDFSCluster;
import org.apache.hadoop.hdfs.MiniDFSNNTopology;
import org.apache.hadoop.hdfs.server.namenode.ha.ConfiguredFailoverProxyProvider;

/**
 * Runs HDFS on loopback until standard input closes, with its data in the directory {@code arguments[0]}.
 * It prints a line once it has written the clients' core-site.xml there. The first of the two NameNodes is the standby.
 */
class MiniCluster {
    public static void main(String[] arguments) throws Exception {
        var cluster = new MiniDFSCluster.Builder(new Configuration(), new File(arguments[0], "data"))
                .nnTopology(MiniDFSNNTopology.simpleHATopology())
                .build();
        cluster.transitionToActive(1);

        var site = new Configuration(false);
        site.set("fs.defaultFS", "hdfs://lake");
        site.set("dfs.replication", "1");
        site.set("dfs.nameservices", "lake");
        site.set("dfs.ha.namenodes.lake", "nn0,nn1");
        site.set("dfs.client.failover.proxy.provider.lake", ConfiguredFailoverProxyProvider.class.getName());
        for (int index = 0; index < 2; index++) {
            var namenode = cluster.getNameNode(index);
            site.set("dfs.namenode.rpc-address.lake.nn" + index, "127.0.0.1:" + namenode.getNameNodeAddress().getPort());
            site.set("dfs.namenode.http-address.lake.nn" + index, "127.0.0.1:" + namenode.getHttpAddress().getPort());
        }
        try (var stream = Files.newOutputStream(Path.of(arguments[0], "core-site.xml"))) {
            site.writeXml(stream);
        }
        System.out.println("ready");
        System.in.read();
        Runtime.getRuntime().halt(0);
    }
}
